"""Joins records with what the driver says, and derives the figures that need both."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from memwatch._host import processes
from memwatch._host.nvml import Gpu, GpuSource, UnreadableGpu
from memwatch._record.layout import Device
from memwatch._record.reader import Entry


class Row(NamedTuple):
    """One process on one device."""

    entry: Entry
    device: Device
    figures: dict[str, int]  # the record's, and driver_bytes and headroom_bytes where known


class Host(NamedTuple):
    rows: list[Row]
    gpus: list[Gpu] | None  # None if the driver does not answer
    unattributed_bytes: dict[str, int]  # by UUID
    unreadable_gpus: list[UnreadableGpu]


def join(entries: Iterable[Entry], ask_driver: GpuSource) -> Host:
    rows = [
        Row(entry, device, dict(figures))
        for entry in entries
        for device, figures in entry.record.figures.items()
    ]
    running = defaultdict(list)
    for row in rows:
        if row.entry.alive and row.device.uuid and "reserved_bytes" in row.figures:
            running[row.device.uuid].append(row)
    answer = ask_driver(list(running))
    gpus = [gpu for gpu in answer or () if isinstance(gpu, Gpu)]
    unreadable = [gpu for gpu in answer or () if isinstance(gpu, UnreadableGpu)]
    host = Host(rows, None if answer is None else gpus, {}, unreadable)
    for gpu in gpus:
        own = running[gpu.uuid]
        for row, driver_bytes in _driver_bytes_by_row(gpu, own):
            row.figures["driver_bytes"] = driver_bytes
        # torch counts memory as reserved that is not on the GPU at all, when a server has put its
        # pool to sleep. Nothing can be derived from such a figure.
        unattributed_bytes = gpu.used_bytes - sum(row.figures["reserved_bytes"] for row in own)
        resident = [row for row in own if _is_resident(row.figures, unattributed_bytes)]
        if len(resident) == len(own):
            host.unattributed_bytes[gpu.uuid] = unattributed_bytes
        for row in resident:
            _add_headroom(row.figures, gpu)
    return host


def _is_resident(figures: dict[str, int], unattributed_bytes: int) -> bool:
    if "driver_bytes" in figures:
        return figures["reserved_bytes"] <= figures["driver_bytes"]
    return unattributed_bytes >= 0


def _add_headroom(figures: dict[str, int], gpu: Gpu) -> None:
    if "recent_peak_allocated_bytes" in figures:
        ceiling = figures["reserved_bytes"] + gpu.free_bytes
        ceiling = min(ceiling, figures.get("limit_bytes", ceiling))
        figures["headroom_bytes"] = ceiling - figures.get("committed_bytes", _committed(figures))


def _committed(figures: dict[str, int]) -> int:
    """For a job of a release that does not record it. This errs on the high side."""
    in_pools = figures.get("graph_pool_bytes", 0) + figures.get("user_pool_bytes", 0)
    in_pools -= figures.get("graph_pool_requested_bytes", 0)
    return figures["recent_peak_allocated_bytes"] + in_pools


def _identity(row: Row) -> tuple[int, int]:
    return row.entry.record.process.pid, row.entry.record.process.start_ticks


def _driver_bytes_by_row(gpu: Gpu, rows: list[Row]) -> list[tuple[Row, int]]:
    """What the driver charges each process, for those where there is no doubt which it is."""
    if not rows:
        return []
    listed = [(processes.identify(pid), used_bytes) for pid, used_bytes in gpu.processes]
    if not processes.in_host_pid_namespace():
        # In a container, some drivers list its own processes and others all of the host's, whose
        # numbers can name the wrong process here.
        holding = [row for row in rows if row.figures["reserved_bytes"] > 0]
        local = [r for r in holding if processes.identify(_identity(r)[0]) == _identity(r)]
        known = {identity for identity, _ in listed}
        if None in known or any(_identity(row) not in known for row in local):
            # These are the host's PIDs, which cannot be matched unless there is only one process.
            is_alone = len(listed) == len(holding) == len(local) == 1
            listed = [(_identity(local[0]), listed[0][1])] if is_alone else []
    # A match is certain if its identity occurs twice: in one record, and once in NVML's list.
    claims = Counter(map(_identity, rows)) + Counter(identity for identity, _ in listed)
    charged = dict(listed)
    return [
        (row, charged[identity])
        for row in rows
        if charged.get(identity := _identity(row)) and claims[identity] == 2
    ]
