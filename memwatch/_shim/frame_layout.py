"""Where this Python keeps what the shim reads of a stack. csrc/base/frames.h does the reading."""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType

from memwatch._errors import MemwatchError

# The offset of the top frame in a thread state, or of its _PyCFrame and then of the frame in that;
# and in a frame, of its caller, its code, its instruction and its first variable.
_FRAMES: dict[object, tuple[int, ...]] = {
    (3, 10): (24, -1, 24, 32, 96, FrameType.__basicsize__ - 8),
    (3, 11): (56, 8, 48, 32, 56, 72),
    (3, 12): (56, 0, 8, 0, 56, 72),
    (3, 13): (72, -1, 8, 0, 56, 72),
    **dict.fromkeys([(3, 14), (3, 15)], (72, -1, 8, 0, 56, 80)),
}
_IS_3_10 = sys.version_info < (3, 11)
_NAME = "co_name" if _IS_3_10 else "co_qualname"
_ODD_LINE = 0x1234567


def checked_layout(describe: Callable[[bytes, int], bytes]) -> bytes:
    """A frames::Layout. `describe` reads the innermost frames by one, and survives a wrong one."""
    frames = None if sys.abiflags else _FRAMES.get(sys.version_info[:2])
    if frames and min(offsets := _code_offsets()) >= 0:
        bytecode = -1 if _IS_3_10 else CodeType.__basicsize__
        # The sizes of the shortest ones, less their characters and the zero that follows.
        data = sys.getsizeof(b"") - 1, sys.getsizeof("") - 1, sys.getsizeof(chr(0x100)) - 4
        layout = struct.pack("14q", *frames, *offsets, bytecode, *data)
        if all(_probe_from_a_generator(partial(describe, layout))):
            return layout
    version = "{}.{}{}".format(*sys.version_info[:2], sys.abiflags)
    raise MemwatchError(
        f"Profiles are off, since memwatch does not know how this Python ({version}) lays out its "
        "frames. They need a standard build of Python 3.10 to 3.15."
    )


def _code_offsets() -> list[int]:
    """Of a code object's file, name, first line and line table. -1 for one that is not found."""
    changes = {"co_firstlineno": _ODD_LINE, _NAME: "another name"}
    code = _probe.__code__.replace(**changes)  # type: ignore[arg-type]
    members = code.co_filename, getattr(code, _NAME), code.co_linetable
    file, name, table = (struct.pack("P", id(member)) for member in members)
    raw = ctypes.string_at(id(code), CodeType.__basicsize__)
    return [*map(raw.find, (file, name, struct.pack("i", _ODD_LINE), table))]


def _probe_from_a_generator(read: Callable[[int], bytes]) -> Iterator[bool]:
    yield _probe(read)


def _probe(read: Callable[[int], bytes]) -> bool:
    """Whether the shim sees this frame and its caller's as Python does."""
    seen, lines = read(2), (sys._getframe().f_lineno, sys._getframe(1).f_lineno)
    names, end_of_file = ("_probe", "_probe_from_a_generator"), _probe.__code__.co_filename[-8:]
    for line, name in zip(lines, names, strict=True):
        if f"{end_of_file}:{line} {name} {id(read)}\n".encode() not in seen:
            return False
    return True
