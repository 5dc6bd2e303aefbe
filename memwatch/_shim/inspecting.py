"""The bridge to the shim's trackers of tests, and its facts of an OOM: api/inspecting.cpp."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_uint32, c_void_p
from functools import partial
from typing import NamedTuple

from memwatch._record.statistics import STATISTIC_NAMES, UNKNOWN
from memwatch._shim.calling import ERROR, bind, read_rows

# As in csrc/core/floors.h.
_SCALES = 7
_FLOORS_KEPT = 64

_Reporter = ctypes.CFUNCTYPE(None)


class Block(NamedTuple):
    """As in csrc/diagnostics/peak_tracker.h."""

    address: int  # 0 once it has been freed
    size_bytes: int
    serial: int
    site: int
    account: int


class OomFacts(NamedTuple):
    device: int
    requested_bytes: int
    free_bytes: int
    unix_ns: int
    thread: int
    is_in_backward: int
    is_likely_retried: int  # by torch itself, with a smaller request
    tensor_bytes: int
    site: int
    stream: int
    step_ends: tuple[int, int]
    figures: dict[str, int]
    # The lowest allocated bytes over the latest stretches of 1, 16, 256 and more allocations.
    floors: list[list[int]]
    profile: bytes  # with the views "now" and "allocated"


class Age(NamedTuple):
    """As in csrc/diagnostics/ages.h."""

    site: int
    first_birth: int
    last_birth: int
    size_bytes: int
    largest_bytes: int
    earlier_bytes: int


class Gap(NamedTuple):
    """As in csrc/diagnostics/cuda/gaps.h."""

    free_bytes: int
    stream: int
    is_large: int
    is_expandable: int
    used_bytes: int
    site: int


class Inspecting:
    def __init__(self, dll: ctypes.CDLL, without_gil: ctypes.CDLL) -> None:
        self.start_tracking: Callable[[], None] = bind(without_gil, "start_tracking", ERROR)
        self.stop_tracking: Callable[[], None] = bind(dll, "stop_tracking", None)
        # Takes a device and a block's address. 0 if the block is charged to no module.
        self.account_of_block: Callable[[int, int], int] = bind(
            dll, "account_of_block", c_uint32, c_int, c_void_p
        )
        self.oom_is_waiting: Callable[[], bool] = bind(dll, "cuda_oom_is_waiting", c_bool)
        self._settle_trackers = bind(dll, "settle_trackers", ERROR, c_bool)
        self._read_tracker = bind(
            dll, "read_tracker", c_int64, c_int, c_bool, POINTER(c_int64), c_void_p, c_int64
        )
        self._set_oom_reporter = bind(dll, "set_cuda_oom_reporter", None, _Reporter)
        self._take_oom = bind(dll, "take_cuda_oom", c_char_p, c_void_p, c_bool, c_int)
        self._read_ages = bind(without_gil, "read_ages", c_int64, c_int, c_int64, c_void_p, c_int64)
        self._read_gaps = bind(without_gil, "read_cuda_gaps", c_int64, c_int, c_void_p, c_int64)
        self._reporters: list[object] = []  # never freed, since the shim may be calling one

    def settle_trackers(self, *, restart_peaks: bool = False) -> None:
        """Takes cuBLAS workspaces out of the test's figures. Call it before reading them."""
        self._settle_trackers(restart_peaks)

    def tracked_peak(self, device: int) -> int:
        peak = c_int64()
        self._read_tracker(device, False, peak, None, 0)
        return peak.value

    def tracked_blocks(self, device: int, *, at_peak: bool = False) -> list[Block]:
        fill = partial(self._read_tracker, device, at_peak, c_int64())
        return list(map(Block._make, read_rows(fill, len(Block._fields))))

    def set_oom_reporter(self, reporter: Callable[[], None] | None) -> None:
        """It is called on a new thread, while the one that ran out of memory waits."""
        self._reporters.append(_Reporter(reporter) if reporter else _Reporter())
        self._set_oom_reporter(self._reporters[-1])

    def read_ages(self, device: int, last_step_end: int) -> list[Age]:
        fill = partial(self._read_ages, device, last_step_end)
        return list(map(Age._make, read_rows(fill, len(Age._fields))))

    def read_gaps(self, gpu: int) -> list[Gap]:
        return list(map(Gap._make, read_rows(partial(self._read_gaps, gpu), len(Gap._fields))))

    def take_oom(self, *, being_reported: bool = False, as_now_on: int = -1) -> OomFacts | None:
        """With `as_now_on`, that GPU's state, for an OOM that was not torch's."""
        plain = OomFacts._fields.index("step_ends")
        head = plain + 2
        tail = head + len(STATISTIC_NAMES)
        raw = (c_int64 * (tail + _SCALES * _FLOORS_KEPT))()
        if not (profile := self._take_oom(raw, being_reported, as_now_on)):
            return None
        figures = zip(STATISTIC_NAMES, raw[head:tail], strict=True)
        floors = (
            raw[start : start + _FLOORS_KEPT] for start in range(tail, len(raw), _FLOORS_KEPT)
        )
        return OomFacts._make(
            (
                *raw[:plain],
                tuple(raw[plain:head]),
                {name: value for name, value in figures if value != UNKNOWN},
                [[value for value in scale if value != UNKNOWN] for scale in floors],
                profile,
            )
        )
