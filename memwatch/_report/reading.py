"""Makes a process's view from its files: an outline for every process, and details for some."""

import os
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

from memwatch._host import kills
from memwatch._host.processes import is_running
from memwatch._profile.profile import Profile
from memwatch._record import context, ending, history, holders, oom, profile
from memwatch._record.account import Account
from memwatch._record.history import Floors, HostSample, floors_of
from memwatch._record.layout import SUFFIX, BadRecordError, Device, Summary
from memwatch._record.reader import Entry, Series, read_series
from memwatch._record.trend import growth_by_allocation, growth_by_step, leak_rate
from memwatch._report.room import estimate_room
from memwatch._report.views import (
    ENDED,
    EXITED,
    HOST_ENDED,
    HOST_KILLED,
    KILLED,
    RUNNING,
    UNKNOWN,
    DeviceView,
    ProcessView,
)

# A copy in MEMWATCH_REPORT_DIR has no lock, and is renewed each minute.
_COPY_IS_FRESH_SECONDS = 150
_EXIT_SECONDS = 5  # in which a job lets go of what it had leaked
_HOLDERS = 3
_NO_SUMMARY = Summary({}, {}, {})


@dataclass
class ProcessFiles:
    """Where one process's files are. It may have only OOM reports, or only an account."""

    view: ProcessView
    skipped: dict[str, str]  # path -> why; shared by all
    entry: Entry | None = None
    folder: Path = Path()
    reports: dict[tuple[str, int], Path] = field(default_factory=dict)  # by device and number

    def _path(self, suffix: str) -> Path:
        return self.folder / (self.view.process.process_uid + suffix)

    @contextmanager
    def _skipping(self, path: Path) -> Iterator[Path]:
        try:
            yield path
        except (FileNotFoundError, PermissionError):
            pass
        except (OSError, BadRecordError) as error:
            self.skipped[str(path)] = str(error)

    def _series(self) -> Series:
        # A living process may replace its record with one that has more devices.
        ended = self.entry.record if self.entry and not self.entry.alive else None
        with suppress(OSError, BadRecordError):
            return read_series(self._path(SUFFIX), ended)
        return Series(b"", {})

    def read_outline(self, entry: Entry, figures: dict[Device, dict[str, int]]) -> None:
        """What it takes to rank the process. It keeps no history, and reads no profile."""
        view, record, series = self.view, entry.record, self._series()
        view.updated_seconds = record.updated_seconds
        starts: list[int] = []
        for device, own in figures.items():
            floors = history.skim_floors(series.devices.get(device, b""))
            starts += floors.unix_seconds[:1]
            kinds, lines, libraries = entry.summaries.get(device, _NO_SUMMARY)
            modules, rate = record.modules.get(device, {}), _leak_rate(floors, record.has_exited)
            view.devices.append(
                DeviceView(device, own, modules, [], rate, kinds, lines=lines, libraries=libraries)
            )
        view.started_seconds = record.process.started_unix_seconds or min(starts, default=0)
        view.state = self._find_state(entry, series.host)

    def _find_state(self, entry: Entry, host_series: bytes) -> str:
        record, view = entry.record, self.view
        if record.has_exited:
            return EXITED
        if entry.alive:
            return RUNNING
        with self._skipping(self._path(ending.SUFFIX)) as path:
            view.ending = ending.read_ending(path, entry.owner)
        if view.ending and view.ending.cause in (ending.EXEC, ending.OS_EXIT):
            return EXITED
        if view.signal not in (None, "SIGKILL"):  # the kernel kills for memory with no other
            return KILLED
        is_fresh = time.time() - record.updated_seconds < _COPY_IS_FRESH_SECONDS
        if record.is_copy and is_fresh and not view.ending:
            return RUNNING
        is_local = record.process.hostname == os.uname().nodename
        if is_local and is_running(record.process.pid, record.process.start_ticks):
            return UNKNOWN
        was_short = any(map(_is_short_of_memory, history.decode_host(host_series, last=2)))
        if view.signal:
            return HOST_KILLED if was_short else KILLED
        # A signal, a crash, os._exit and exec all leave the same record.
        return HOST_ENDED if was_short else ENDED

    def add_account(self, account: Account) -> None:
        """Call after read_outline(), if the process has a record."""
        view = self.view
        view.account = account
        if self.entry is None:
            view.updated_seconds = max(view.updated_seconds, account.latest.unix_seconds)
            is_running = account.is_current(time.time()) and not kills.has_vanished(account)
            view.state = EXITED if account.has_exited else RUNNING if is_running else ENDED
        could_be = view.state not in (RUNNING, EXITED) and view.signal in (None, "SIGKILL")
        if (could_be or account.was_killed) and kills.was_killed(account):
            view.state, view.was_oom_killed = HOST_KILLED, True

    def in_full(self) -> ProcessView:
        """A copy with all its details, which take about a megabyte for as long as it is kept."""
        devices = [*map(copy, self.view.devices)]
        files = replace(self, view=replace(self.view, devices=devices, ooms=[]))
        files.read_history()
        files.read_reports()
        files.read_profile()
        return files.view

    def read_history(self) -> None:
        if not self.entry:
            return
        series = self._series()
        self.view.host = history.decode_host(series.host)
        for view in self.view.devices:
            view.history = history.decode_device(series.devices.get(view.device, b""))
            floors = floors_of(view.history)
            view.leak_bytes_per_second = _leak_rate(floors, self.entry.record.has_exited)

    def read_reports(self) -> None:
        for path in self.reports.values():
            with self._skipping(path):
                self.view.ooms.append(oom.read_report(path))
        self.view.ooms.sort(key=lambda report: report.unix_seconds)

    def read_contexts(self) -> None:
        if self.entry:
            with self._skipping(self._path(context.SUFFIX)) as path:
                _add_contexts(self.view, context.read_contexts(path, self.entry.owner))

    def read_profile(self) -> None:
        self.read_contexts()
        if self.entry:
            with self._skipping(self._path(profile.SUFFIX)) as path:
                _add_profiles(self.view, profile.read_profile(path, self.entry.owner))
            with self._skipping(self._path(holders.SUFFIX)) as path:
                if self.view.is_leaking:
                    _add_holders(self.view, holders.read_answer(path, self.entry.owner))


def _leak_rate(floors: Floors, has_exited: bool) -> int | None:
    times, values = floors
    if has_exited and times:
        end = bisect_right(times, times[-1] - _EXIT_SECONDS)
        times, values = times[:end], values[:end]
    return leak_rate(Floors(times, values))


def _add_contexts(process: ProcessView, context_bytes: dict[str, int]) -> None:
    for view in process.devices:
        if context_bytes.get(view.device.name, 0) > 0:
            view.figures["context_bytes"] = context_bytes[view.device.name]


def _add_profiles(process: ProcessView, views: list[profile.View]) -> None:
    found = {(view.device, view.name): Profile._of(view) for view in views if view.sites}
    for view in process.devices:
        own = {each.name: each for each in views if each.device == view.device.name}
        # A job that leaks, or has run out, has not shown all that it needs.
        if view.device.capacity_bytes and not (view.leak_bytes_per_second or process.oom_count):
            view.room = estimate_room(own, view.figures, view.device.capacity_bytes, view.libraries)
        if peak := found.get((view.device.name, "peak")):
            view.peak, view.peak_kinds = peak, peak.by("kind")
        if view.leak_bytes_per_second and "grown" in own and (sites := _growing(own["grown"])):
            view.grown = Profile._of(own["grown"]._replace(sites=sites))


def _add_holders(process: ProcessView, answer: holders.Answer) -> None:
    """Those of the lines that keep growing, or the largest if those cannot be told."""
    for view in (view for view in process.devices if view.leak_bytes_per_second):
        found = answer.holders.get(view.device.name, [])
        places = [f"{place} " for place in view.grown.by("line")] if view.grown else []
        growing = [h for h in found if any(place in (h.allocated_by or "") for place in places)]
        view.holders = (growing or found)[:_HOLDERS]
        view.next_step = answer.next_steps.get(view.device.name)


def _growing(grown: profile.View) -> tuple[profile.Site, ...]:
    """An earlier release's profile has no highs, and lists only the sites that were growing."""
    sites = []
    for site in grown.sites:
        if not (highs := grown.highs.get(site._replace(size_bytes=0, count=0))):
            sites.append(site)
        elif growth := (
            growth_by_step(highs, grown.step or 1) or growth_by_allocation(highs, grown.allocations)
        ):
            sites.append(site._replace(size_bytes=growth.size_bytes))
    return tuple(sorted(sites, key=lambda site: -site.size_bytes))


def _is_short_of_memory(sample: HostSample) -> bool:
    _, available, resident, used, limit = sample
    if used is not None and limit and used >= 0.9 * limit:
        return True
    return available is not None and available < max(256 << 20, (resident or 0) // 20)
