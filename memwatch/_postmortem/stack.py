"""What the frames that ran out of memory say of the job's intent."""

import types
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from memwatch._holders.frames import variables_of, visible_variables
from memwatch._holders.roots import Start, frames_of, is_library_file, is_module_call
from memwatch._postmortem.bytecode import reachable_from, statement_at, statements_of
from memwatch._postmortem.dataflow import Place
from memwatch._record.profile import Frame
from memwatch._runtime.objects import own_attributes
from memwatch._shim.sources import TORCH_DIR


def places_of(start: Start) -> list[Place]:
    """The outermost first. A traceback's frames have run on since, and its entries have not."""
    if not isinstance(start, types.TracebackType):
        return [(frame, frame.f_lasti) for frame, _ in frames_of(start)]
    return [(start.tb_frame, start.tb_lasti), *places_of(start.tb_next)]


def stack_of(start: Start) -> tuple[Frame, ...]:
    """For a job with no profile."""
    return tuple(
        Frame(
            file := frame.f_code.co_filename,
            line,
            frame.f_code.co_name,
            file.startswith(f"{TORCH_DIR}/"),
        )
        for frame, line in frames_of(start)
    )


def describe(stack: tuple[Frame, ...]) -> str | None:
    """The job's own innermost line, and a library's beneath it: torch's if there is no other."""
    frames = [frame for frame in stack if frame.file]
    own = [
        n for n, frame in enumerate(frames) if not (frame.is_library or is_library_file(frame.file))
    ]
    beneath = frames[own[-1] + 1 :] if own else frames
    library = [frame for frame in beneath if not frame.is_library] or beneath
    shown = [*(frames[n] for n in own[-1:]), *library[-1:]]
    places = (f"{frame.place} in {frame.function.rpartition('<locals>.')[2]}" for frame in shown)
    return ", through ".join(places) or None


def is_evaluating(start: Start) -> bool:
    """Whether the model that is being called is in eval mode, or else all that the job names.

    A frozen one does not count: it has a graph only if its input is what is being optimized.
    """
    models = [_running_model(start)]
    if models == [None]:
        frames = (f for f, _ in frames_of(start) if not is_library_file(f.f_code.co_filename))
        values = (value for frame in frames for value in visible_variables(frame).values())
        models = [value for value in values if _has_parts(value)]
    models = [each for each in models if not _is_frozen(each)]
    return bool(models) and all(own_attributes(each).get("training") is False for each in models)


def _is_frozen(model: object) -> bool:
    with torch._C.DisableTorchFunction():
        flags = [each.requires_grad for each in _parameters_of(model)]
    return bool(flags) and not any(flags)


def _has_parts(value: object) -> bool:
    """A model has, and a loss function has none."""
    tables = own_attributes(value) if issubclass(type(value), nn.Module) else {}
    return bool(tables.get("_modules") or tables.get("_parameters"))


def running_parameters(start: Start) -> frozenset[int]:
    """The id() of each of that module's."""
    return frozenset(map(id, _parameters_of(_running_model(start))))


def _parameters_of(model: object) -> Iterator[torch.Tensor]:
    """Not through parameters(), which the job may have overridden."""
    modules, seen = [model], set()
    for module in modules:
        if id(module) not in seen:
            seen.add(id(module))
            modules += own_attributes(module).get("_modules", {}).values()
            parameters = own_attributes(module).get("_parameters", {}).values()
            yield from (each for each in parameters if each is not None)


def _running_model(start: Start) -> object:
    calls = (frame for frame, _ in frames_of(start) if is_module_call(frame))
    return next((variables_of(frame).get("self") for frame in calls), None)


@dataclass(frozen=True)
class RunningCode:
    """The functions that are running, but for torch's, each with the offset that it has reached."""

    places: tuple[tuple[types.CodeType, int], ...] = ()

    @classmethod
    def of(cls, start: Start) -> "RunningCode":
        places = ((frame.f_code, offset) for frame, offset in places_of(start))
        return cls(tuple(p for p in places if not p[0].co_filename.startswith(f"{TORCH_DIR}/")))

    def can_end(self) -> bool:
        """False in a loop that has no way out, such as `while True`."""
        starts = (statement_at(statements_of(code), offset) for code, offset in self.places)
        return all(any(each.ends_the_call for each in reachable_from(start)) for start in starts)

    def reads_anywhere(self, name: str) -> bool:
        """The functions that they define count too."""
        codes = (each for code, _ in self.places for each in _with_nested(code))
        statements = (statement for code in codes for statement in statements_of(code))
        return any(read.name == name for statement in statements for read in statement.reads)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_nested(constant)
