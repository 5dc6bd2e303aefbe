"""Tells a floor that keeps rising from one that has risen and stopped."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from statistics import median

from memwatch._record.history import DeviceSample, Floors

LONG_SECONDS = 60  # a shorter rise may be one step, or a cache that is filling
_PARTS = 8
_MIN_SAMPLES = 2 * _PARTS
_BURST_PARTS = 48
_MIN_BURSTS = 3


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


def floors_of(history: Sequence[DeviceSample]) -> Floors:
    return Floors([s.unix_seconds for s in history], [s.floor_allocated_bytes for s in history])


def leak_rate(history: Sequence[DeviceSample]) -> int | None:
    """Bytes a second; 0 if the floor is not rising, and None if there is too little history."""
    return rate_of_rise(floors_of(history))


def rate_of_rise(floors: Floors) -> int | None:
    """leak_rate(), from the only columns that it needs."""
    times = floors.unix_seconds
    if len(times) < _MIN_SAMPLES:
        return None
    end, span = times[-1], times[-1] - times[0]
    for seconds in (span / 2, span, 600, 60):
        first = bisect_left(times, end - seconds)
        if len(times) - first < _MIN_SAMPLES or times[first] == end:
            continue
        length = end - times[first] + 1
        lows = _lows(floors, first, _PARTS)
        if steady_rise(lows) >= _least_rise(lows):
            return (lows[-1] - lows[1]) * _PARTS // (length * (_PARTS - 2))
    for seconds in (span, span / 2, 600):
        first = bisect_left(times, end - seconds)
        if len(times) - first >= _BURST_PARTS and end - times[first] >= 2 * LONG_SECONDS:
            lows = _lows(floors, first, _BURST_PARTS)
            if (rise := _rise_in_bursts(lows)) >= _least_rise(lows):
                return rise // (end - times[first])
    return 0


def _least_rise(lows: Sequence[int]) -> int:
    return max(1 << 20, lows[-1] // 200)


def _lows(floors: Floors, first: int, count: int) -> list[int]:
    """In parts of equal time, since old samples are a minute apart and new ones a second."""
    times, values = floors
    start, length = times[first], times[-1] - times[first] + 1
    bounds = (start - (-length * part // count) for part in range(count + 1))  # rounded up
    edges = [bisect_left(times, bound, first) for bound in bounds]
    return [min(values[left:right]) for left, right in pairwise(edges) if left < right]


def _rise_in_bursts(lows: Sequence[int]) -> int:
    """How far they rose, if in several like steps of which the next is not overdue, or else 0."""
    # Only what was never given back counts. The first part may include building the model.
    kept = [*accumulate(reversed(lows[1:]), min)][::-1]
    noise = (kept[-1] - kept[0]) // (4 * len(kept)) if kept else 0
    steps, pauses = [], [0]
    rises = (later - earlier for earlier, later in pairwise(kept))
    for is_rising, run in groupby(rises, lambda rise: rise > noise):
        if is_rising:
            steps.append(sum(run))
            pauses.append(0)
        else:
            pauses[-1] = len([*run])
    if len(steps) < _MIN_BURSTS:
        return 0
    alike = [step for step in steps if 3 * step >= median(steps) >= step / 3]
    is_going_on = 3 * steps[-1] >= median(steps) and pauses[-1] <= 1.5 * max(pauses[1:-1]) + 1
    # By the median, since a burst that is under way also holds what it will give back.
    return int(median(alike)) * len(alike) if len(alike) >= _MIN_BURSTS and is_going_on else 0
