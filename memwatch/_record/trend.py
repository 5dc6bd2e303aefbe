"""Tells a floor that keeps rising from one that has risen and stopped."""

from collections.abc import Sequence
from itertools import pairwise

from memwatch._record.history import DeviceSample

LONG_SECONDS = 60  # a shorter rise may be one step, or a cache that is filling
_PARTS = 8
_MIN_SAMPLES = 2 * _PARTS


def steady_rise(floors: Sequence[int]) -> int:
    """How far they rose, if they rose in every eighth of their length, and otherwise 0."""
    if len(floors) < _PARTS:
        return 0
    edges = [len(floors) * part // _PARTS for part in range(_PARTS + 1)]
    lows = [min(floors[start:end]) for start, end in pairwise(edges)]
    rises = sorted(later - earlier for earlier, later in pairwise(lows))
    # Compared with the median rise, since the first may include building the model.
    return lows[-1] - lows[0] if 4 * rises[0] >= rises[len(rises) // 2] > 0 else 0


def seconds_of(history: Sequence[DeviceSample]) -> int:
    return history[-1].unix_seconds - history[0].unix_seconds if history else 0


def leak_rate(history: Sequence[DeviceSample]) -> int | None:
    """Bytes a second; 0 if the floor is not rising, and None if there is too little history."""
    if len(history) < _MIN_SAMPLES:
        return None
    end, span = history[-1].unix_seconds, seconds_of(history)
    for seconds in (span / 2, span, 600, 60):
        window = [sample for sample in history if sample.unix_seconds >= end - seconds]
        if len(window) < _MIN_SAMPLES or window[0].unix_seconds == end:
            continue
        # By time, since old samples are a minute apart and new ones a second.
        start, length = window[0].unix_seconds, end - window[0].unix_seconds + 1
        parts: dict[int, list[int]] = {}
        for sample in window:
            part = (sample.unix_seconds - start) * _PARTS // length
            parts.setdefault(part, []).append(sample.floor_allocated_bytes)
        lows = [min(part) for part in parts.values()]
        if steady_rise(lows) >= max(1 << 20, lows[-1] // 200):
            return (lows[-1] - lows[1]) * _PARTS // (length * (_PARTS - 2))
    return 0
