"""The bridge to the shim's spans, charges and timelines: csrc/api/tracing.cpp."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_uint32, c_uint64
from functools import partial
from pathlib import Path

from memwatch._record.statistics import PHASES, SNAPSHOT_STATISTICS
from memwatch._shim.calling import ERROR, Figures, bind, read_rows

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
        self.follow_autograd: Callable[[], None] = bind(dll, "follow_autograd", ERROR)
        self.start_nvtx: Callable[[], None] = bind(dll, "start_nvtx", ERROR)
        # Takes the id() of the code of the closure of this thread's optimizer step. Keep it alive.
        self.note_closure: Callable[[int], None] = bind(dll, "note_closure", None, ctypes.c_void_p)

        # Each enter_ function pushes a span on this thread's stack, and returns what leave takes.
        built_in = bind(dll, "built_in", ctypes.py_object, c_int)
        self.enter_module: Callable[[int], int] = built_in(0)
        self.leave: Callable[[int], object] = built_in(1)
        self.enter_region: Callable[[int], int] = bind(dll, "enter_region", c_ssize_t, c_uint32)
        # Scopes need not nest, so each has an id.
        self.open_scope: Callable[[int], int] = bind(dll, "open_scope", c_uint64, c_uint32)
        self.close_scope: Callable[[int], None] = bind(dll, "close_scope", None, c_uint64)

        # A capture gets an id, which its replays and forget_graph take.
        self.capture_has_begun: Callable[[], int] = bind(dll, "cuda_capture_has_begun", c_uint64)
        self.replay_begins: Callable[[int], int] = bind(
            dll, "cuda_replay_begins", c_ssize_t, c_uint64
        )
        self.replay_ends: Callable[[int], None] = bind(dll, "cuda_replay_ends", None, c_ssize_t)
        self.forget_graph: Callable[[int, c_bool], None] = bind(
            dll, "cuda_forget_graph", None, c_uint64, c_bool
        )
        # Returns whether the timeline has any event.
        self.stop_timeline: Callable[[int], bool] = bind(
            without_gil, "stop_timeline", c_bool, c_uint64
        )

        self._set_charging = bind(without_gil, "set_charging", ERROR, c_bool)
        self._label = bind(dll, "label", c_uint32, c_char_p, c_size_t, c_bool)
        self._label_text = bind(dll, "label_text", c_size_t, c_uint32, c_char_p)
        self._read_balances = bind(
            dll, "read_balances", c_int64, c_int, c_int64, ctypes.c_void_p, ctypes.c_void_p, c_int64
        )
        self._mark = bind(dll, "mark", None, c_char_p, c_size_t)
        self._start_timeline = bind(
            without_gil, "start_timeline", ERROR, c_char_p, c_char_p, c_int64, c_int, c_uint64
        )
        self._set_title = bind(without_gil, "set_timeline_title", ERROR, c_uint64, c_char_p)
        self.is_charging = False
        self._accounts: dict[int, tuple[str, str]] = {}

    def start_charging(self) -> None:
        """From now on, each block is attributed to the module and phase that allocate it."""
        self._set_charging(True)
        self.is_charging = True

    def label(self, text: str, *, is_scope: bool = False) -> int:
        data = _encoded(text, _MAX_LABEL_BYTES)
        return int(self._label(data, len(data), is_scope))

    def module_key(self, text: str, *, is_wrapper: bool = False) -> int:
        """For enter_module, which takes NO_MODULE to ask whether a key is needed."""
        return 2 * self.label(text) + is_wrapper

    def account_name(self, account: int) -> tuple[str, str]:
        """The module or scope, and the phase."""
        if account not in self._accounts:
            label, phase = divmod(account, len(PHASES))
            text = ctypes.create_string_buffer(_MAX_LABEL_BYTES)
            size = self._label_text(label, text)
            self._accounts[account] = text.raw[:size].decode(), PHASES[phase]
        return self._accounts[account]

    def read_balances(self, device: int, window: int) -> tuple[Figures, list[tuple[str, str, int]]]:
        """The figures, and at the same instant the bytes of each module and phase."""
        figures = (c_int64 * len(SNAPSHOT_STATISTICS))()
        rows = read_rows(partial(self._read_balances, device, window, figures), 2)
        return tuple(figures), [(*self.account_name(account), size) for account, size in rows]

    def mark(self, text: str) -> None:
        data = _encoded(text, _MAX_MARK_BYTES)
        self._mark(data, len(data))

    def start_timeline(self, path: Path, title: str, max_bytes: int, gpu_depth: int) -> int:
        """Returns the timeline's id. It waits for the disk, however long that takes."""
        seed = int.from_bytes(os.urandom(8), "little")
        name = _encoded(title, _MAX_TITLE_BYTES)
        self._start_timeline(os.fsencode(path), name, max_bytes, gpu_depth, seed)
        return seed

    def set_timeline_title(self, timeline: int, title: str) -> None:
        self._set_title(timeline, _encoded(title, _MAX_TITLE_BYTES))
