"""The bridge to the built shim. No module outside this package knows how it is called."""

import ctypes
import functools
import os
import re
import struct
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, py_object
from pathlib import Path

from memwatch._errors import MemwatchError
from memwatch._record.statistics import SNAPSHOT_STATISTICS
from memwatch._settings import Settings
from memwatch._shim import cache, sources
from memwatch._shim.calling import Figures, check, declare
from memwatch._shim.files import Files
from memwatch._shim.inspecting import Inspecting
from memwatch._shim.nodes import NodeReader
from memwatch._shim.tracing import Tracing

# As in csrc/core/ledger.h.
CPU = -1
MAX_CUDA_DEVICES = 128
SNAPSHOT_WINDOW = 1

_FiguresBuffer = c_int64 * len(SNAPSHOT_STATISTICS)
_unpack = struct.Struct(f"{len(SNAPSHOT_STATISTICS)}q").unpack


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
            self._without_gil = ctypes.CDLL(str(path))  # for calls that may wait on torch
        except OSError as error:
            raise _load_failure(error) from error
        figures = POINTER(c_int64)
        declare(
            dll,
            ("count_cpu", c_char_p, []),
            ("count_cuda", c_char_p, []),
            ("manage_cuda", c_char_p, [c_int, c_bool, c_bool]),
            ("cuda_graph_is_going", None, [c_size_t, py_object]),
            ("stop_releasing_cuda_pools", None, []),
            ("read", None, [c_int, c_int64, figures]),
            ("open_window", c_char_p, [c_int, POINTER(c_int64), figures]),
            ("close_window", None, [c_int, c_int64, figures]),
            ("reset_peaks", None, [c_int, c_int]),
            ("start_sampling_cuda", c_char_p, []),
            ("take_the_records_warning", c_bool, []),
            ("disown_stderr", None, []),
        )
        declare(
            self._without_gil,
            ("publish_once", c_char_p, [c_int, c_int64, POINTER(c_int), c_int, c_char_p]),
            ("start_publishing", c_char_p, [c_int, c_int64, POINTER(c_int), c_int]),
            ("stop_publishing", None, []),
            ("listen", c_char_p, [c_char_p, POINTER(c_char_p), POINTER(c_char_p), c_bool]),
        )
        if sys.__stderr__ is None:
            dll.memwatch_disown_stderr()
        # With no argument types, checking which would double the cost of the call.
        self._read_snapshot = dll.memwatch_read_snapshot
        self._read_snapshot.restype = None
        self.files = Files(self._without_gil)
        self.tracing = Tracing(dll, self._without_gil)
        self.inspecting = Inspecting(dll, self._without_gil)

    def node_reader(self) -> NodeReader:
        return NodeReader(self._dll)

    def count_cpu(self) -> None:
        check(self._dll.memwatch_count_cpu())

    def count_cuda(self) -> None:
        check(self._dll.memwatch_count_cuda())

    def manage_cuda(
        self, no_caching: bool | None, release_pools: bool, inductor_may_hold_blocks: bool
    ) -> None:
        setting = -1 if no_caching is None else no_caching
        check(self._dll.memwatch_manage_cuda(setting, release_pools, inductor_may_hold_blocks))

    def capture_is_ending(self, graph: int) -> None:
        self._without_gil.memwatch_cuda_capture_is_ending(c_size_t(graph))

    def on_graph_going(self, graph: int) -> Callable[[object], None]:
        """It runs no Python, in which a weak reference would swallow a signal handler's error."""
        return functools.partial(self._dll.memwatch_cuda_graph_is_going, graph)

    def capture_has_failed(self) -> None:
        self._without_gil.memwatch_cuda_capture_has_failed()

    def stop_releasing_pools(self) -> None:
        self._dll.memwatch_stop_releasing_cuda_pools()

    def read(self, device: int, window: int) -> Figures:
        figures = _FiguresBuffer()
        self._dll.memwatch_read(device, window, figures)
        return _unpack(figures)

    def read_snapshot(self, device: int) -> Figures:
        figures = _FiguresBuffer()
        self._read_snapshot(device, figures)
        return _unpack(figures)

    def open_window(self, device: int) -> tuple[int, Figures]:
        window, figures = c_int64(), _FiguresBuffer()
        check(self._dll.memwatch_open_window(device, window, figures))
        return window.value, _unpack(figures)

    def close_window(self, device: int, window: int) -> Figures:
        figures = _FiguresBuffer()
        self._dll.memwatch_close_window(device, window, figures)
        return _unpack(figures)

    def reset_peaks(self, device: int | None) -> None:
        """None is every device."""
        first, last = (CPU, MAX_CUDA_DEVICES - 1) if device is None else (device, device)
        self._dll.memwatch_reset_peaks(first, last)

    def start_sampling_cuda(self) -> None:
        check(self._dll.memwatch_start_sampling_cuda())

    def publish_once(
        self, descriptor: int, offset: int, devices: Sequence[int], cgroup: str
    ) -> None:
        """`devices` are in rising order."""
        numbers = (c_int * len(devices))(*devices)
        check(
            self._without_gil.memwatch_publish_once(
                descriptor, offset, numbers, len(devices), os.fsencode(cgroup)
            )
        )

    def start_publishing(self, descriptor: int, offset: int, devices: Sequence[int]) -> None:
        numbers = (c_int * len(devices))(*devices)
        check(
            self._without_gil.memwatch_start_publishing(descriptor, offset, numbers, len(devices))
        )

    def take_the_records_warning(self) -> bool:
        """True only the first time, since the shim's own thread may have warned already."""
        return bool(self._dll.memwatch_take_the_records_warning())

    def stop_publishing(self) -> None:
        self._without_gil.memwatch_stop_publishing()

    def listen(
        self, name: str, command: Sequence[str], environ: Mapping[str, str], has_record: bool
    ) -> None:
        """See csrc/record/listener.h."""
        lists = _c_strings(command), _c_strings(map("=".join, environ.items()))
        check(self._without_gil.memwatch_listen(os.fsencode(name), *lists, has_record))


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
