"""The variables from which a search for tensors starts, the likeliest first."""

import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from memwatch._holders.frames import variables_of
from memwatch._shim.sources import TORCH_DIR

# A template for the path's description, the variable's name, and its value.
Root = tuple[str, str, Any]

_LIBRARIES = (sysconfig.get_path("stdlib"), f"{TORCH_DIR}/", "<frozen")
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_library_file(file: object) -> bool:
    if not isinstance(file, str) or file.startswith((*_LIBRARIES, _OWN)):
        return True
    return "/site-packages/" in file or "/dist-packages/" in file


def user_roots(frame: types.FrameType | None) -> Iterator[Root]:
    modules = _modules()
    main = modules.get("__main__", {})
    if "IPython" in sys.modules and isinstance(outputs := main.get("Out"), dict):
        yield from (("{}", f"Out[{number}]", value) for number, value in list(outputs.items()))
    yield from _globals("__main__", main)
    for name, variables in modules.items():
        if name != "__main__" and not is_library_file(variables.get("__file__")):
            yield from _globals(name, variables)
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    for each in reversed(frames):  # the outermost name for a thing is the one that its author knows
        if not is_library_file(each.f_code.co_filename):
            yield from _locals(each, "{}, in {place}")
    traceback = getattr(sys, "last_traceback", None)
    while isinstance(traceback, types.TracebackType):
        yield from _locals(traceback.tb_frame, "the last traceback: {}, in {place}")
        traceback = traceback.tb_next


def library_roots(frame: types.FrameType | None) -> Iterator[Root]:
    while frame is not None:
        if is_library_file(frame.f_code.co_filename) and not frame.f_code.co_filename.startswith(
            _OWN
        ):
            yield from _locals(frame, "{}, in {place}")
        frame = frame.f_back
    for name, variables in _modules().items():
        is_skipped = name.partition(".")[0] in ("sys", "memwatch")
        if not is_skipped and is_library_file(variables.get("__file__")):
            yield from _globals(name, variables)


def _modules() -> dict[str, dict[str, Any]]:
    # Not vars(), which would make a lazy module load.
    return {
        name: object.__getattribute__(module, "__dict__")
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType) and name != "__mp_main__"
    }


def _globals(module: str, variables: dict[str, Any]) -> Iterator[Root]:
    prefix = "" if module == "__main__" else f"{module}."
    # A notebook's names for its outputs start with an underscore, and say less than any other.
    for name in sorted(map(str, list(variables)), key=lambda name: name.startswith("_")):
        if not name.startswith("__") and name != "Out":
            yield "{}", prefix + name, variables.get(name)


def _locals(frame: types.FrameType, wording: str) -> Iterator[Root]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a module's or a class's body
        return
    place = f"{code.co_name}() at {os.path.basename(code.co_filename)}:{frame.f_lineno}"
    wording = wording.replace("{place}", place.replace("{}", ""))
    variables = variables_of(frame).items()
    yield from ((wording, name, value) for name, value in variables if str(name).isidentifier())
