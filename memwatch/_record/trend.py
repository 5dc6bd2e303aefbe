"""The one definition of growing memory, for `top`, `report`, `run`, the alert and OOM verdicts."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from operator import sub
from typing import NamedTuple

from memwatch._record.history import Floors

LEAK_SECONDS = 60  # a shorter rise may be one step, or a cache that is filling
_SLICES = 48


class Growth(NamedTuple):
    start: int  # the time of its first rise
    end: int  # and of its latest
    size_bytes: int
    rate: float  # bytes for each unit of time


def find_growth(
    times: Sequence[int], levels: Sequence[int], now: int, least_time: int = 0, least_bytes: int = 1
) -> Growth | None:
    """The longest stretch of growth that is still going on. `levels` must never fall.

    Time may go by any clock: seconds, steps or allocations. Memory is growing if all of these hold
    for the whole history, or for its last half, quarter and so on:

    - It rose in three or more instalments. The first and the second third of the rise took about
      as long as each other, and the last third is not taking much longer.
    - The next rise is not overdue: the present pause is at most 1.5 times the longest before it.
    - The rise took `least_time`, and came to `least_bytes`.
    """
    span = now - times[0] if times else 0
    shortest = max(2, least_time + least_time // 10)
    lengths = [span >> halvings for halvings in range(span.bit_length())]
    starts = [bisect_left(times, now - length) for length in lengths if length >= shortest]
    starts.append(bisect_left(times, now - shortest))
    # The first level is only a base, and the first rise may be the building of a model.
    for first in sorted({1, 2, *starts} - {0}):
        if first >= len(levels) or levels[-1] - levels[first - 1] < least_bytes:
            break
        growth = _growth_above(levels[first - 1], times, levels, now)
        if growth and (growth.end - growth.start) * _SLICES >= least_time * (_SLICES - 2):
            return growth
    return None


def _growth_above(
    base: int, times: Sequence[int], levels: Sequence[int], now: int
) -> Growth | None:
    size_bytes = levels[-1] - base
    heights = (base + size_bytes * (part + 0.5) / _SLICES for part in range(_SLICES))
    places = [bisect_right(levels, height) for height in heights]
    passed = [times[place] for place in places]
    start, one_third, two_thirds = passed[:: _SLICES // 3]
    quicker, slower = sorted((one_third - start, two_thirds - one_third))
    longest_pause = max(later - earlier for earlier, later in pairwise(passed))
    is_even = 4 * quicker >= slower > 0 and now - two_thirds <= 3 * slower
    if not is_even or now - passed[-1] > 1.5 * longest_pause + 1:
        return None
    risen_bytes = levels[places[2 * _SLICES // 3] - 1] - levels[places[0] - 1]
    return Growth(start, passed[-1], size_bytes, risen_bytes / (two_thirds - start))


def never_given_back(floors: Sequence[int]) -> list[int]:
    """At each time, the lowest level from then on."""
    return [*accumulate(reversed(floors), min)][::-1]


def find_leak(floors: Floors) -> Growth | None:
    """A device's growth of a minute or more, in memory that has never been given back.

    The latest rise does not count while the job has given back one that was at least half as
    large and as gradual, such as the outputs of the epoch before.
    """
    times, values = floors
    if not times:
        return None
    kept = never_given_back(values)
    least_bytes = max(1 << 20, kept[-1] // 200)
    if kept[-1] - kept[0] < least_bytes:
        return None
    returned = list(map(sub, values, kept))
    growth = find_growth(times, kept, times[-1], LEAK_SECONDS, least_bytes)
    if growth and not _has_returned_a_rise(times, returned, growth.size_bytes // 2):
        return growth
    # A leak beneath such rises shows in the levels that they fell back to.
    large_bytes = max(least_bytes, max(returned) // 4)
    end = next((n + 2 for n in reversed(range(len(times))) if returned[n] >= large_bytes), 0)
    troughs = [n for n in range(1, len(times[:end])) if returned[n - 1] and not returned[n]]
    trough_times, trough_levels = [times[n] for n in troughs], [kept[n] for n in troughs]
    return find_growth(trough_times, trough_levels, times[-1], LEAK_SECONDS, least_bytes)


def _has_returned_a_rise(times: Sequence[int], returned: Sequence[int], size_bytes: int) -> bool:
    for is_up, run in groupby(range(1, len(times)), lambda n: 8 * returned[n] > size_bytes):
        places = list(run)
        top = next((n for n in places if returned[n] >= size_bytes), None)
        if is_up and top is not None:
            climb = slice(places[0] - 1, top + 1)
            levels = never_given_back(returned[climb])
            if find_growth(times[climb], levels, times[top], least_bytes=size_bytes // 2):
                return True
    return False


def leak_rate(floors: Floors) -> int | None:
    """Bytes a second; 0 if the device is not leaking, and None if its history is too short."""
    times = floors.unix_seconds
    if not times or times[-1] - times[0] < LEAK_SECONDS:
        return None
    growth = find_leak(floors)
    return int(growth.rate) if growth else 0


class High(NamedTuple):
    """A site held more bytes at this time than ever before."""

    allocations: int
    step: int
    size_bytes: int


def growth_by_step(highs: Sequence[High], step: int) -> Growth | None:
    """Of one site, from step to step. Whatever the job does between steps takes no time."""
    return _growth_of([high.step for high in highs], highs, step)


def growth_by_allocation(highs: Sequence[High], allocations: int) -> Growth | None:
    """Of one site, however short the time and whether or not the job takes steps."""
    return _growth_of([high.allocations for high in highs], highs, allocations)


def _growth_of(times: list[int], highs: Sequence[High], now: int) -> Growth | None:
    if len(highs) < 3:
        return None
    return find_growth([times[0], *times], [0, *(high.size_bytes for high in highs)], now)
