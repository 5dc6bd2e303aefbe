"""What the frames that ran out of memory say of the job's intent."""

import dis
import types
from bisect import bisect_right

from memwatch._holders.frames import variables_of
from memwatch._holders.roots import Start, frames_of, is_library_file, is_module_call
from memwatch._record.profile import Frame
from memwatch._runtime.objects import own_attributes
from memwatch._shim.sources import TORCH_DIR

_PIPELINES = f"{TORCH_DIR}/distributed/pipelining/"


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
    calls = (frame for frame, _ in frames_of(start) if is_module_call(frame))
    module = next((variables_of(frame).get("self") for frame in calls), None)
    return own_attributes(module).get("training") is False


def goes_on_to_backward(start: Start) -> bool:
    """Whether one of the running functions names a backward pass on this line or a later one."""
    return any(
        frame.f_code.co_filename.startswith(_PIPELINES) or _names_backward(frame.f_code, line)
        for frame, line in frames_of(start)
    )


def _names_backward(code: types.CodeType, first_line: int) -> bool:
    names = {name for name in code.co_names if "backward" in name or name == "autograd"}
    if not names or code.co_filename.startswith(f"{TORCH_DIR}/"):
        return False
    starts = [(offset, line) for offset, line in dis.findlinestarts(code) if line]
    offsets = [offset for offset, _ in starts]
    return any(
        starts[bisect_right(offsets, each.offset) - 1][1] >= first_line
        for each in dis.get_instructions(code)
        if each.opname.startswith("LOAD") and type(each.argval) is str and each.argval in names
    )
