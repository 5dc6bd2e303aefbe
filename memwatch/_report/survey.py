"""All that some folders say of each process, the worst first."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from memwatch._errors import MemwatchError
from memwatch._host.joining import join
from memwatch._host.nvml import Gpu, GpuSource
from memwatch._profile.profile import Profile
from memwatch._record import layout, oom, profile
from memwatch._record.history import DeviceSample, HostSample
from memwatch._record.layout import BadRecordError, Device, Process
from memwatch._record.reader import Entry, read_folder, read_history
from memwatch._record.trend import LONG_SECONDS, leak_rate, seconds_of
from memwatch._report.room import Room, estimate_room
from memwatch._sizes import format_size
from memwatch._text import format_duration, format_time, printable

RUNNING, EXITED, KILLED, HOST_KILLED = "running", "exited", "killed", "killed for host memory"
UNKNOWN = "unknown"
# What the text and the table show of each device, by title.
HEADLINE_FIGURES = {
    "allocated": "allocated_bytes",
    "reserved": "reserved_bytes",
    "peak": "peak_allocated_bytes",
    "headroom": "headroom_bytes",
}
# A copy in MEMWATCH_REPORT_DIR has no lock, and is renewed each minute.
_COPY_IS_FRESH_SECONDS = 150
_EXIT_SECONDS = 5  # in which a job lets go of what it had leaked


@dataclass
class DeviceView:
    device: Device
    figures: dict[str, int]
    modules: dict[tuple[str, str], int]
    history: list[DeviceSample]
    leak_bytes_per_second: int | None
    peak_kinds: dict[str, int] = field(default_factory=dict)
    # These need the profile's file, which is private.
    peak: Profile | None = None
    grown: Profile | None = None  # only for a leak
    room: Room | None = None  # only for a job that has taken steps

    def describe_figures(self) -> str:
        shown = ((title, self.figures.get(key)) for title, key in HEADLINE_FIGURES.items())
        return ", ".join(
            f"{title} {format_size(size)}" for title, size in shown if size is not None
        )

    def describe_kinds(self) -> str:
        kinds = self.peak_kinds.items()
        return printable(", ".join(f"{kind} {format_size(size)}" for kind, size in kinds))

    def describe_trend(self) -> str:
        if not (rate := self.leak_bytes_per_second):
            return "too short a history to tell a leak" if rate is None else "steady"
        text = f"leaking {format_size(60 * rate)} a minute"
        if (headroom := self.figures.get("headroom_bytes")) is not None:
            text += f", so out of memory in {format_duration(max(0, headroom) / rate)}"
        return text


@dataclass
class ProcessView:
    process: Process
    state: str = UNKNOWN
    updated_seconds: float = 0
    devices: list[DeviceView] = field(default_factory=list)
    host: list[HostSample] = field(default_factory=list)
    ooms: list[oom.OomReport] = field(default_factory=list)

    @property
    def oom_count(self) -> int:
        counted = sum(view.figures.get("ooms", 0) for view in self.devices)
        return max(counted, len(self.ooms))

    @property
    def is_leaking(self) -> bool:
        return any(view.leak_bytes_per_second for view in self.devices)

    def describe_state(self) -> str:
        last = format_time(self.updated_seconds)
        return {
            RUNNING: f"Running at {last}.",
            EXITED: f"Exited at {last}.",
            HOST_KILLED: f"Ended abruptly at {last}, most likely killed for lack of host memory.",
            KILLED: f"Ended abruptly at {last}: a signal, a crash or os._exit.",
            UNKNOWN: "Its record is gone.",
        }[self.state]

    def describe_host(self) -> str:
        if not self.host:
            return "unknown"
        _, available, resident, used, limit = self.host[-1]
        of_limit = f"of {format_size(limit)}" if limit else "with no limit"
        cgroup = f", cgroup {format_size(used)} {of_limit}" if used is not None else ""
        return (
            f"{format_size(resident)} resident{cgroup}, {format_size(available)} left on the host"
        )

    def severity(self) -> tuple[float, ...]:
        figures = [view.figures for view in self.devices]
        headroom = min(
            (f["headroom_bytes"] for f in figures if "headroom_bytes" in f), default=2**63
        )
        peak = max((f.get("peak_allocated_bytes", 0) for f in figures), default=0)
        is_fatal = self.oom_count > 0 or self.state == HOST_KILLED
        return (
            is_fatal,
            self.is_leaking,
            self.state == KILLED,
            self.state == RUNNING,
            -headroom,
            peak,
        )


@dataclass
class Survey:
    processes: list[ProcessView]
    gpus: list[Gpu]
    skipped: dict[str, str]  # path -> why


def survey(
    folders: Sequence[Path],
    ask_driver: GpuSource,
    ended_since_seconds: float = 0,
    *,
    with_profiles: bool = True,
) -> Survey:
    entries: dict[str, tuple[Entry, Path]] = {}
    reports: dict[tuple[str, str, int], oom.OomReport] = {}
    skipped: dict[str, str] = {}
    for folder in folders:
        try:
            listing = read_folder(folder, ended_since_seconds)
            names = os.listdir(folder) if folder.exists() else []
        except OSError as error:
            raise MemwatchError(f"Cannot read {folder}: {error.strerror}.") from error
        skipped |= {str(folder / name): why for name, why in listing.skipped.items()}
        for entry in listing.entries:
            known = entries.setdefault(uid := entry.record.process.process_uid, (entry, folder))[0]
            if (entry.alive, entry.record.updated_seconds) > (
                known.alive,
                known.record.updated_seconds,
            ):
                entries[uid] = entry, folder
        for name in sorted(name for name in names if name.endswith(oom.SUFFIX)):
            try:
                report = oom.read_report(folder / name)
                if report.unix_seconds >= ended_since_seconds:
                    reports[report.process.process_uid, report.device.name, report.number] = report
            except (OSError, BadRecordError) as error:
                skipped[str(folder / name)] = str(error)

    host = join([entry for entry, _ in entries.values()], ask_driver)
    figures = {(row.entry.record.process.process_uid, row.device): row.figures for row in host.rows}
    views = {
        uid: _view(entry, folder, {d: figures[uid, d] for d in entry.record.figures})
        for uid, (entry, folder) in entries.items()
    }
    for uid, (entry, folder) in entries.items() if with_profiles else ():
        path = folder / (uid + profile.SUFFIX)
        try:
            _add_profiles(views[uid], profile.read_profile(path, entry.owner))
        except (FileNotFoundError, PermissionError):
            pass
        except (OSError, BadRecordError) as error:
            skipped[str(path)] = str(error)
    for (uid, _, _), report in sorted(reports.items(), key=lambda item: item[1].unix_seconds):
        views.setdefault(uid, ProcessView(report.process)).ooms.append(report)
    shown = [view for view in views.values() if view.devices or view.ooms]
    return Survey(sorted(shown, key=ProcessView.severity, reverse=True), host.gpus or [], skipped)


def _view(entry: Entry, folder: Path, figures: dict[Device, dict[str, int]]) -> ProcessView:
    record = entry.record
    view = ProcessView(record.process, updated_seconds=record.updated_seconds)
    histories: dict[Device, list[DeviceSample]] = {}
    with suppress(OSError, BadRecordError):
        view.host, histories = read_history(folder / (record.process.process_uid + layout.SUFFIX))
    for device, own in figures.items():
        history = histories.get(device, [])
        modules = record.modules.get(device, {})
        working = history[: -_EXIT_SECONDS if record.has_exited else None]
        rate = leak_rate(working) if seconds_of(working) >= LONG_SECONDS else None
        kinds = entry.summaries[device].peak_kinds if device in entry.summaries else {}
        view.devices.append(DeviceView(device, own, modules, history, rate, kinds))
    is_fresh_copy = record.is_copy and time.time() - record.updated_seconds < _COPY_IS_FRESH_SECONDS
    if record.has_exited:
        view.state = EXITED
    elif entry.alive or is_fresh_copy:
        view.state = RUNNING
    else:
        view.state = HOST_KILLED if any(map(_is_short_of_memory, view.host[-2:])) else KILLED
    return view


def _add_profiles(process: ProcessView, views: list[profile.View]) -> None:
    found = {(view.device, view.name): Profile._of(view) for view in views if view.sites}
    for view in process.devices:
        own = {each.name: each for each in views if each.device == view.device.name}
        if view.device.capacity_bytes and not view.leak_bytes_per_second:
            view.room = estimate_room(own, view.figures, view.device.capacity_bytes)
        if peak := found.get((view.device.name, "peak")):
            view.peak, view.peak_kinds = peak, peak.by("kind")
        if view.leak_bytes_per_second:
            view.grown = found.get((view.device.name, "grown"))


def _is_short_of_memory(sample: HostSample) -> bool:
    _, available, resident, used, limit = sample
    if used is not None and limit and used >= 0.9 * limit:
        return True
    return available is not None and available < max(256 << 20, (resident or 0) // 20)
