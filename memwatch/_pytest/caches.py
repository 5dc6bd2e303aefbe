"""Tells a regression from the filling of a cache, which whichever test comes first pays for.

Growth is a cache's only if all of these hold:

1. The test newly keeps memory from a line, and other tests kept it from that line in the baseline.
   That memory outlives the test's own fixtures.
2. The process's tests together keep no more from the line than the baseline's did. A cache is
   filled once, so a later test that keeps its own share as well takes the excuse away again.
3. Without the blocks that went into the filling, the peak is within the tolerance.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from memwatch._pytest.baseline import Peak
from memwatch._pytest.comparing import Change, Comparison


class Allocation(NamedTuple):
    """A block that was alive at a test's peak, or that the test has kept."""

    line: str  # as a baseline names it
    function: tuple[str, str]  # the line's file and function
    size_bytes: int
    serial: int  # counts up with each allocation
    is_at_peak: bool
    is_in_test_function: bool
    # The rest are only for a block that was kept.
    callers: frozenset[tuple[str, str]] = frozenset()  # the functions between the test and the line
    is_alive: Callable[[], bool] | None = None


@dataclass
class _Share:
    """What one test of this process has kept from one line, of what the baseline allows for."""

    test: str
    size_bytes: int
    is_alive: Callable[[], bool]
    outlived_fixtures: bool | None = None  # unknown until the test's teardown has ended

    @property
    def spent_bytes(self) -> int:
        """A cache that has dropped an entry may be filled again."""
        return 0 if self.outlived_fixtures and not self.is_alive() else self.size_bytes


@dataclass
class _Excuse:
    change: Change
    allocations: list[Allocation]
    fillers: dict[str, dict[str, Peak]]  # for each line, the tests that kept it in the baseline
    shares: dict[str, _Share]  # by line


class Caches:
    """For one process, since each of xdist's workers fills its own."""

    def __init__(self, comparison: Comparison) -> None:
        self._tolerance = comparison.tolerance
        self._saved = comparison.baseline.tests
        # These two go by device and line.
        self._keepers: dict[tuple[str, str], dict[str, Peak]] = defaultdict(dict)
        self._shares: dict[tuple[str, str], list[_Share]] = defaultdict(list)
        self._latest_shares: list[_Share] = []
        self._excuses: dict[tuple[str, str], _Excuse] = {}  # by test and device
        for test, peaks in self._saved.items():
            for device, peak in peaks.items():
                for line in peak.kept or {}:
                    self._keepers[device, line][test] = peak

    def note_kept(self, test: str, device: str, now: Peak, allocations: list[Allocation]) -> None:
        """Counts what a test has kept just as it did in the baseline."""
        before = self._saved.get(test, {}).get(device, Peak(0))
        for line, size_bytes in (now.kept or {}).items():
            shares = self._shares[device, line]
            shares[:] = [share for share in shares if share.test != test]  # a test may be rerun
            if usual_bytes := min(size_bytes, _kept(before, line)):
                self._spend(test, device, line, usual_bytes, allocations)

    def note_teardown(self, *, of_shared_fixture: bool) -> None:
        """Call once a test's own fixtures are gone, and when a fixture of a wider scope ends."""
        for share in self._latest_shares:
            share.outlived_fixtures = of_shared_fixture or share.is_alive()
        self._latest_shares.clear()

    def excuse(self, test: str, change: Change, allocations: list[Allocation]) -> list[str]:
        """The tests in whose place this one has filled a cache, if that explains its growth."""
        excuse = _Excuse(change, allocations, {}, {})
        for line in change.now.kept or {}:
            if fillers := self._fillers(test, change, line):
                excuse.fillers[line] = fillers
        if not self._explains(excuse):
            return []
        for line in excuse.fillers:
            size_bytes = _newly_kept(change, line)
            excuse.shares[line] = self._spend(test, change.device, line, size_bytes, allocations)
        self._excuses[test, change.device] = excuse
        return sorted({name for fillers in excuse.fillers.values() for name in fillers})

    def withdraw_excuses(self) -> Iterator[tuple[str, str, str]]:
        """Gives each test whose growth has turned out to be its own, its device, and the reason."""
        for (test, device), excuse in list(self._excuses.items()):
            reason = None
            for line in list(excuse.fillers):
                if excuse.shares[line].outlived_fixtures is False:
                    reason = "that memory was freed with its fixtures"
                elif self._unspent_bytes(device, line) < 0:
                    reason = "a later test kept that memory too"
                else:
                    continue
                del excuse.fillers[line]
            if reason and not self._explains(excuse):
                del self._excuses[test, device]
                yield test, device, reason

    def _spend(
        self, test: str, device: str, line: str, size_bytes: int, allocations: list[Allocation]
    ) -> _Share:
        checks = [each.is_alive for each in allocations if each.line == line and each.is_alive]
        share = _Share(test, size_bytes, lambda: any(is_alive() for is_alive in checks))
        self._shares[device, line].append(share)
        self._latest_shares.append(share)
        return share

    def _unspent_bytes(self, device: str, line: str) -> int:
        saved_bytes = sum(_kept(peak, line) for peak in self._keepers[device, line].values())
        return saved_bytes - sum(share.spent_bytes for share in self._shares[device, line])

    def _fillers(self, test: str, change: Change, line: str) -> dict[str, Peak]:
        size_bytes = _newly_kept(change, line)
        if not 0 < size_bytes <= self._unspent_bytes(change.device, line):
            return {}
        others = {n: peak for n, peak in self._keepers[change.device, line].items() if n != test}
        sizes = size_bytes, _kept(change.now, line)
        alike = {name: peak for name, peak in others.items() if _kept(peak, line) in sizes}
        # A line that the test has always kept from may simply have grown, so the size must match.
        return alike if alike or _kept(change.before, line) else others

    def _explains(self, excuse: _Excuse) -> bool:
        change = excuse.change
        filling: dict[int, int] = {}  # sizes by serial, so that no block counts twice
        peaks: dict[str, int] = {}
        for line, fillers in excuse.fillers.items():
            filling |= _filling(change, excuse.allocations, line, fillers)
            peaks |= {name: peak.peak_bytes for name, peak in fillers.items()}
        # Filling cannot have cost more than the whole peaks of the tests that used to pay for it.
        cost_bytes = min(sum(filling.values()), sum(peaks.values()))
        allowed_bytes = self._tolerance.allowed_bytes(change.before.peak_bytes)
        return change.growth_bytes - cost_bytes <= allowed_bytes


def _kept(peak: Peak, line: str) -> int:
    return (peak.kept or {}).get(line, 0)


def _newly_kept(change: Change, line: str) -> int:
    return _kept(change.now, line) - _kept(change.before, line)


def _filling(
    change: Change, allocations: list[Allocation], line: str, fillers: Mapping[str, Peak]
) -> dict[int, int]:
    """The blocks at the peak that are the cache of `line` or were made to fill it, by serial.

    A temporary is the filling's if it came before the cache was complete, or later from a function
    that led to the cache. It is not if the test's own function made it. Where the test used the
    temporary's line with a full cache too, only as much counts as the fillers had from that line.
    """
    cached = [each for each in allocations if each.line == line and each.is_alive]
    last_serial = max((each.serial for each in cached), default=0)
    callers = {function for each in cached for function in each.callers}
    is_filled_by_the_test = any(each.is_in_test_function for each in cached)
    usual_lines = change.before.lines or {}
    room = Counter[str]()
    for peak in fillers.values():
        room |= Counter(peak.lines)
    cache_room_bytes = _newly_kept(change, line)

    sizes = {}
    for block in (each for each in allocations if each.is_at_peak):
        if block.line == line and block.is_alive:
            sizes[block.serial] = min(block.size_bytes, cache_room_bytes)
            cache_room_bytes -= sizes[block.serial]
        elif block.serial > last_serial:
            if block.function in callers and block.line != line and block.line not in usual_lines:
                sizes[block.serial] = block.size_bytes
        elif block.is_in_test_function and not is_filled_by_the_test:
            continue
        elif block.line in usual_lines:
            sizes[block.serial] = min(block.size_bytes, room[block.line])
            room[block.line] -= sizes[block.serial]
        else:
            sizes[block.serial] = block.size_bytes
    return sizes
