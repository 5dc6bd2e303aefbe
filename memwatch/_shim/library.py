"""The bridge to the built shim. No module outside this package knows how it is called."""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, py_object
from pathlib import Path
from typing import NamedTuple

from memwatch._builds import cache
from memwatch._errors import MemwatchError
from memwatch._record.statistics import SNAPSHOT_STATISTICS
from memwatch._settings import Settings
from memwatch._shim import sources
from memwatch._shim.calling import ERROR, Figures, bind
from memwatch._shim.files import Files
from memwatch._shim.inspecting import Inspecting
from memwatch._shim.nodes import NodeReader
from memwatch._shim.profiling import Profiling
from memwatch._shim.tracing import Tracing

# As in csrc/core/ledger.h.
CPU = -1
MAX_CUDA_DEVICES = 128
SNAPSHOT_WINDOW = 1

_FiguresBuffer = c_int64 * len(SNAPSHOT_STATISTICS)
_unpack = struct.Struct(f"{len(SNAPSHOT_STATISTICS)}q").unpack


class ProfilePlace(NamedTuple):
    """As in csrc/record/profile_file.h."""

    path: Path
    temporary: Path
    mode: int


def _load_failure(error: OSError) -> MemwatchError:
    cure = "Run `memwatch build --force`."
    if re.search(r"version `(GLIBCXX|CXXABI|GCC)_", str(error)):
        cure = (
            "Its compiler is too new for the C++ library that this Python uses. Update that "
            "library, or name an older compiler in CXX and run `memwatch build --force`."
        )
    return MemwatchError(f"The built shim does not load ({error}). {cure}")


class Library:
    def __init__(self, path: Path) -> None:
        try:
            # PyDLL keeps the GIL. These calls are brief, and winning it back can take 5 ms.
            self._dll = dll = ctypes.PyDLL(str(path))
            without_gil = ctypes.CDLL(str(path))  # for calls that may wait on torch
        except OSError as error:
            raise _load_failure(error) from error
        if sys.__stderr__ is None:
            bind(dll, "disown_stderr", None)()
        self.files = Files(without_gil)
        self.tracing = Tracing(dll, without_gil)
        self.profiling = Profiling(dll, without_gil)
        self.inspecting = Inspecting(dll, without_gil)

        self.count_cpu: Callable[[], None] = bind(dll, "count_cpu", ERROR)
        self.count_cuda: Callable[[], None] = bind(dll, "count_cuda", ERROR)
        self.start_sampling_cuda: Callable[[], None] = bind(dll, "start_sampling_cuda", ERROR)
        self.stop_releasing_pools: Callable[[], None] = bind(dll, "stop_releasing_cuda_pools", None)
        self.stop_publishing: Callable[[], None] = bind(without_gil, "stop_publishing", None)
        # True only the first time, since the shim's own thread may have warned already.
        self.claim_record_warning: Callable[[], bool] = bind(
            dll, "take_the_records_warning", c_bool
        )

        # A graph is named by its id(). graph_is_going ignores its second argument, so that it can
        # be a weak reference's callback.
        self.capture_is_ending: Callable[[int], None] = bind(
            without_gil, "cuda_capture_is_ending", None, c_size_t
        )
        self.capture_has_failed: Callable[[], None] = bind(
            without_gil, "cuda_capture_has_failed", None
        )
        self.graph_is_going: Callable[[int, object], None] = bind(
            dll, "cuda_graph_is_going", None, c_size_t, py_object
        )

        figures, strings = POINTER(c_int64), POINTER(c_char_p)
        record = c_int, c_int64, POINTER(c_int), c_int  # descriptor, offset, devices, their count
        self._manage_cuda = bind(dll, "manage_cuda", ERROR, c_int, c_bool, c_bool)
        self._read = bind(dll, "read", None, c_int, c_int64, figures)
        self._open_window = bind(dll, "open_window", ERROR, c_int, POINTER(c_int64), figures)
        self._close_window = bind(dll, "close_window", None, c_int, c_int64, figures)
        self._reset_peaks = bind(dll, "reset_peaks", None, c_int, c_int)
        self._publish_once = bind(
            without_gil, "publish_once", ERROR, *record, *[c_char_p] * 3, c_int
        )
        self._start_publishing = bind(without_gil, "start_publishing", ERROR, *record)
        self._listen = bind(without_gil, "listen", ERROR, c_char_p, strings, strings, c_bool)
        # With no argument types, since checking them would double the cost of the call.
        self._read_snapshot = dll.memwatch_read_snapshot
        self._read_snapshot.restype = None

    def node_reader(self) -> NodeReader:
        return NodeReader(self._dll)

    def manage_cuda(
        self, no_caching: bool | None, release_pools: bool, inductor_may_hold_blocks: bool
    ) -> None:
        setting = -1 if no_caching is None else no_caching
        self._manage_cuda(setting, release_pools, inductor_may_hold_blocks)

    def read(self, device: int, window: int) -> Figures:
        figures = _FiguresBuffer()
        self._read(device, window, figures)
        return _unpack(figures)

    def read_snapshot(self, device: int) -> Figures:
        figures = _FiguresBuffer()
        self._read_snapshot(device, figures)
        return _unpack(figures)

    def open_window(self, device: int) -> tuple[int, Figures]:
        """A window tracks peaks of its own. Returns its id, and the figures at its start."""
        window, figures = c_int64(), _FiguresBuffer()
        self._open_window(device, window, figures)
        return window.value, _unpack(figures)

    def close_window(self, device: int, window: int) -> Figures:
        figures = _FiguresBuffer()
        self._close_window(device, window, figures)
        return _unpack(figures)

    def reset_peaks(self, device: int | None) -> None:
        """None is every device."""
        first, last = (CPU, MAX_CUDA_DEVICES - 1) if device is None else (device, device)
        self._reset_peaks(first, last)

    def publish_once(
        self, descriptor: int, offset: int, devices: list[int], cgroup: str, profile: ProfilePlace
    ) -> None:
        """`devices` are in rising order."""
        numbers = (c_int * len(devices))(*devices)
        paths = map(os.fsencode, (cgroup, str(profile.path), str(profile.temporary)))
        self._publish_once(descriptor, offset, numbers, len(devices), *paths, profile.mode)

    def start_publishing(self, descriptor: int, offset: int, devices: list[int]) -> None:
        self._start_publishing(descriptor, offset, (c_int * len(devices))(*devices), len(devices))

    def listen(
        self, name: str, command: Sequence[str], environ: Mapping[str, str], has_record: bool
    ) -> None:
        """See csrc/record/listener.h."""
        lists = _c_strings(command), _c_strings(map("=".join, environ.items()))
        self._listen(os.fsencode(name), *lists, has_record)


def _c_strings(texts: Iterable[str]) -> "ctypes.Array[c_char_p]":
    items = [*map(os.fsencode, texts), None]
    return (c_char_p * len(items))(*items)


def load_library(settings: Settings) -> Library:
    """From the cache, or else built now."""
    path = cache.find_library(settings, sources.library_name())
    if path is None:
        from memwatch._shim.build import build_library

        path = build_library(settings)
    with cache.pinned(path) as name:
        return Library(name)
