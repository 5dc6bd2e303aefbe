"""The bridge to the shim's spans, charges and timelines: csrc/api/tracing.cpp."""

import ctypes
import os
import struct
from collections.abc import Callable
from ctypes import (
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_ssize_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from functools import partial
from pathlib import Path

from memwatch._record.statistics import PHASES, SNAPSHOT_STATISTICS
from memwatch._shim.calling import Figures, check, declare

# As in csrc/core/labels.h and csrc/timeline/perfetto.cpp.
NO_MODULE = 0
GRAPH_CAPTURE = 1
_MAX_LABEL_BYTES = 200
_MAX_TITLE_BYTES = 100
_MAX_MARK_BYTES = 2000


def _encoded(text: str, max_bytes: int) -> bytes:
    return text.encode(errors="backslashreplace")[:max_bytes].decode(errors="ignore").encode()


class Tracing:
    def __init__(self, dll: ctypes.CDLL, without_gil: ctypes.CDLL) -> None:
        self._dll, self._without_gil = dll, without_gil
        declare(
            dll,
            ("built_in", ctypes.py_object, [c_int]),
            ("follow_autograd", c_char_p, []),
            ("label", c_uint32, [c_char_p, c_size_t, c_bool]),
            ("note_closure", None, [c_void_p]),
            ("label_text", c_size_t, [c_uint32, c_char_p]),
            ("read_balances", c_int64, [c_int, c_int64, c_void_p, c_void_p, c_int64]),
            ("enter_region", c_ssize_t, [c_uint32]),
            ("open_scope", c_uint64, [c_uint32]),
            ("close_scope", None, [c_uint64]),
            ("mark", None, [c_char_p, c_size_t]),
            ("start_nvtx", c_char_p, []),
            ("cuda_capture_has_begun", c_uint64, []),
            ("cuda_forget_graph", None, [c_uint64, c_bool]),
            ("cuda_replay_begins", c_ssize_t, [c_uint64]),
            ("cuda_replay_ends", None, [c_ssize_t]),
        )
        declare(
            without_gil,
            ("set_charging", c_char_p, [c_bool]),
            ("start_timeline", c_char_p, [c_char_p, c_char_p, c_int64, c_int, c_uint64]),
            ("set_timeline_title", c_char_p, [c_uint64, c_char_p]),
            ("stop_timeline", c_bool, [c_uint64]),
        )
        self.enter_module: Callable[[int], int] = dll.memwatch_built_in(0)
        self.leave: Callable[[int], object] = dll.memwatch_built_in(1)
        self.is_charging = False
        self._accounts: dict[int, tuple[str, str]] = {}

    def follow_autograd(self) -> None:
        check(self._dll.memwatch_follow_autograd())

    def set_charging(self, value: bool) -> None:
        check(self._without_gil.memwatch_set_charging(value))
        self.is_charging = value

    def start_nvtx(self) -> None:
        check(self._dll.memwatch_start_nvtx())

    def label(self, text: str, *, is_scope: bool = False) -> int:
        data = _encoded(text, _MAX_LABEL_BYTES)
        return int(self._dll.memwatch_label(data, len(data), is_scope))

    def module_key(self, text: str, *, is_wrapper: bool = False) -> int:
        """For enter_module, which takes NO_MODULE to ask whether a key is needed."""
        return 2 * self.label(text) + is_wrapper

    def note_closure(self, code_id: int) -> None:
        """For the optimizer step that this thread has just begun. The code must be kept alive."""
        self._dll.memwatch_note_closure(code_id)

    def account_name(self, account: int) -> tuple[str, str]:
        """The module or scope, and the phase."""
        if account not in self._accounts:
            label, phase = divmod(account, len(PHASES))
            text = ctypes.create_string_buffer(_MAX_LABEL_BYTES)
            size = self._dll.memwatch_label_text(label, text)
            self._accounts[account] = text.raw[:size].decode(), PHASES[phase]
        return self._accounts[account]

    def read_balances(self, device: int, window: int) -> tuple[Figures, list[tuple[str, str, int]]]:
        """The figures, and at the same instant the bytes of each module and phase."""
        figures, room = (c_int64 * len(SNAPSHOT_STATISTICS))(), 1024
        while True:
            pairs = (c_int64 * (2 * room))()
            count = self._dll.memwatch_read_balances(device, window, figures, pairs, room)
            if count <= room:
                found = struct.iter_unpack("qq", bytes(pairs)[: 16 * count])
                return tuple(figures), [(*self.account_name(a), size) for a, size in found]
            room = 2 * count

    def enter_region(self, label: int) -> int:
        return int(self._dll.memwatch_enter_region(label))

    def open_scope(self, label: int) -> int:
        return int(self._dll.memwatch_open_scope(label))

    def close_scope(self, scope: int) -> None:
        self._dll.memwatch_close_scope(scope)

    def mark(self, text: str) -> None:
        data = _encoded(text, _MAX_MARK_BYTES)
        self._dll.memwatch_mark(data, len(data))

    def start_timeline(self, path: Path, title: str, max_bytes: int, gpu_depth: int) -> int:
        """Gives the timeline's id. It waits for the disk, however long that takes."""
        seed = int.from_bytes(os.urandom(8), "little")
        arguments = os.fsencode(path), _encoded(title, _MAX_TITLE_BYTES), max_bytes, gpu_depth, seed
        check(self._without_gil.memwatch_start_timeline(*arguments))
        return seed

    def set_timeline_title(self, timeline: int, title: str) -> None:
        check(
            self._without_gil.memwatch_set_timeline_title(
                timeline, _encoded(title, _MAX_TITLE_BYTES)
            )
        )

    def stop_timeline(self, timeline: int) -> bool:
        """Returns whether anything had happened in it."""
        return bool(self._without_gil.memwatch_stop_timeline(timeline))

    def capture_has_begun(self) -> int:
        return int(self._dll.memwatch_cuda_capture_has_begun())

    def calls_that_forget(
        self, scope: int, graph: int, keep_events: c_bool
    ) -> list[Callable[[], object]]:
        """They close a capture's scope and forget its graph, and run no Python code."""
        return [
            partial(self._dll.memwatch_close_scope, scope),
            partial(self._dll.memwatch_cuda_forget_graph, graph, keep_events),
        ]

    def replay_begins(self, graph: int) -> int:
        return int(self._dll.memwatch_cuda_replay_begins(graph))

    def replay_ends(self, place: int) -> None:
        self._dll.memwatch_cuda_replay_ends(place)
