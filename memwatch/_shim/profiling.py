"""The bridge to csrc/api/profiling.cpp."""

import ctypes
import os
from collections.abc import Callable, Iterable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint16, c_ulong, c_void_p
from types import CodeType
from typing import NamedTuple

from memwatch._settings import PROFILE_MODES
from memwatch._shim.calling import ERROR, bind
from memwatch._shim.frame_layout import checked_layout

_Answerer = ctypes.CFUNCTYPE(None)


class Owners(NamedTuple):
    """Whose files are whose, by the starts of their paths. The longest start decides."""

    user: Iterable[str]
    library: Iterable[str]
    compiler: Iterable[str]


class Place(NamedTuple):
    """A site's phase, and its innermost frame that is not a library's."""

    phase: str
    line: str
    function: str
    file: str  # empty for a row such as "(other)", which is then the function


class Profiling:
    def __init__(self, dll: ctypes.CDLL, without_gil: ctypes.CDLL) -> None:
        self.stop_walking: Callable[[], None] = bind(dll, "stop_walking", None)
        # Modules go by their id(). A parent, a child, and the child's name.
        self.add_module: Callable[[int, int, bytes], None] = bind(
            dll, "add_module", None, c_size_t, c_size_t, c_char_p
        )
        self.forget_module: Callable[[int], None] = bind(dll, "forget_module", None, c_size_t)
        # Takes a tensor's _cdata.
        self.note_parameter: Callable[[int], None] = bind(dll, "note_parameter", None, c_void_p)
        # Takes a device, and whether to read its peak. Gives what a profile's file would hold.
        self.read: Callable[[int, bool], bytes] = bind(
            without_gil, "read_profile", c_char_p, c_int, c_bool
        )
        # Takes a device and a block's address. Gives its birth, above 16 bits for its site.
        self.origin_of_block: Callable[[int, int], int] = bind(
            dll, "origin_of_block", c_int64, c_int, c_void_p
        )
        # Takes a GPU, a library's name and its bytes.
        self.set_library_bytes: Callable[[int, bytes, int], None] = bind(
            dll, "set_library_bytes", None, c_int, c_char_p, c_int64
        )
        # Takes nanoseconds, of which 0 ends the pause.
        self.pause_allocations: Callable[[int], None] = bind(
            dll, "pause_allocations", None, c_int64
        )
        self.pause_backward_too: Callable[[], None] = bind(dll, "pause_backward_too", None)
        self.is_paused: Callable[[int], bool] = bind(dll, "is_thread_paused", c_bool, c_ulong)
        self._describe_frames = bind(dll, "describe_frames", c_char_p, c_char_p, c_int)
        self._start_walking = bind(dll, "start_walking", ERROR, c_char_p, c_char_p)
        self._set_landmarks = bind(dll, "set_landmarks", None, c_void_p)
        self._start = bind(without_gil, "start_profiling", ERROR, c_int)
        self._describe_site = bind(dll, "describe_site", c_char_p, c_uint16)
        self._set_answerer = bind(dll, "set_answerer", None, _Answerer)
        self._kept: list[object] = []  # never freed, since the shim has their addresses

    def start_walking(self, owners: Owners) -> None:
        """Gives sites their frames. Raises MemwatchError if this Python's cannot be read."""
        kinds = zip("ulc", owners, strict=True)  # as in csrc/allocator/profiling/codes.h
        lines = "\n".join(letter + start for letter, starts in kinds for start in starts)
        self._start_walking(checked_layout(self._describe_frames), os.fsencode(lines))

    def set_landmarks(self, calls: Iterable[CodeType | None], backward: CodeType | None) -> None:
        """Two functions whose first variable is a module being called, and backward's caller."""
        self._kept.append(codes := [*calls, backward])
        self._set_landmarks((c_size_t * 3)(*(id(code) if code else 0 for code in codes)))

    def start(self, mode: str) -> None:
        self._start(PROFILE_MODES.index(mode))

    def place_of(self, site: int) -> Place:
        return Place(*self._describe_site(site).decode(errors="replace").split("\n", 3))

    def set_answerer(self, answer: Callable[[], None] | None) -> None:
        """It is called on a new thread whenever `memwatch holders` asks."""
        self._kept.append(answerer := _Answerer(answer) if answer else _Answerer())
        self._set_answerer(answerer)
