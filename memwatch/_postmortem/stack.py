"""What the frames that ran out of memory say of the job's intent."""

import dis
import types
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from memwatch._holders.frames import variables_of
from memwatch._holders.roots import Start, frames_of, is_library_file, is_module_call
from memwatch._record.profile import Frame
from memwatch._runtime.objects import own_attributes
from memwatch._shim.sources import TORCH_DIR

# The parts of torch that call the job's forward, and then run its backward themselves.
_DIFFERENTIATORS = (
    f"{TORCH_DIR}/distributed/pipelining/",
    f"{TORCH_DIR}/_functorch/eager_transforms.py",
)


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
    """Whether the outermost module that is being called is in eval mode."""
    return own_attributes(_running_model(start)).get("training") is False


def running_parameters(start: Start) -> frozenset[int]:
    """The id() of each of that module's."""
    modules, seen, found = [_running_model(start)], set(), set[int]()
    for module in modules:
        if id(module) not in seen:
            seen.add(id(module))
            modules += own_attributes(module).get("_modules", {}).values()
            found.update(map(id, own_attributes(module).get("_parameters", {}).values()))
    return frozenset(found)


def _running_model(start: Start) -> object:
    calls = (frame for frame, _ in frames_of(start) if is_module_call(frame))
    return next((variables_of(frame).get("self") for frame in calls), None)


@dataclass(frozen=True)
class RunningCode:
    """The functions that are running, each with its line."""

    places: tuple[tuple[types.CodeType, int], ...] = ()

    @classmethod
    def of(cls, start: Start) -> "RunningCode":
        return cls(tuple((frame.f_code, line) for frame, line in frames_of(start)))

    def goes_on_to_backward(self) -> bool:
        files = (code.co_filename for code, _ in self.places)
        return any(file.startswith(_DIFFERENTIATORS) for file in files) or self.reads_ahead(
            lambda name: "backward" in name or name == "autograd"
        )

    def reads_ahead(self, is_wanted: Callable[[str], bool]) -> bool:
        """Whether one of them names such a thing on its line or a later one."""
        return any(_reads(code, is_wanted, line) for code, line in self.places)

    def reads_anywhere(self, name: str) -> bool:
        """The functions that they define count too."""
        codes = (each for code, _ in self.places for each in _with_nested(code))
        return any(_reads(code, name.__eq__, 0) for code in codes)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_nested(constant)


def _reads(code: types.CodeType, is_wanted: Callable[[str], bool], first_line: int) -> bool:
    known = *code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars
    names = {*filter(is_wanted, known)}
    if not names or code.co_filename.startswith(f"{TORCH_DIR}/"):
        return False
    starts = [(offset, line) for offset, line in dis.findlinestarts(code) if line]
    offsets = [offset for offset, _ in starts]
    return any(
        starts[bisect_right(offsets, each.offset) - 1][1] >= first_line
        for each in dis.get_instructions(code)
        if "LOAD" in each.opname
        and each.opcode not in dis.hasconst
        and not names.isdisjoint(each.argval if type(each.argval) is tuple else [each.argval])
    )
