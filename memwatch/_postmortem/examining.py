"""Gathers all that is known of an OOM into a report. It makes no CUDA call."""

import os
import types
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from memwatch._holders.finding import Findings, find
from memwatch._holders.tensors import GRADIENT, PARAMETER, STATE
from memwatch._host.joining import join
from memwatch._host.nvml import Nvml
from memwatch._postmortem import verdict
from memwatch._record.history import DeviceSample
from memwatch._record.layout import SUFFIX, BadRecordError, Device, Process, Record
from memwatch._record.oom import Holding, OomReport
from memwatch._record.reader import Entry, read_folder, read_history
from memwatch._record.trend import leak_rate, seconds_of
from memwatch._shim.inspecting import OomFacts
from memwatch._text import printable
from memwatch._threads import call_with_timeout

_SEARCH_SECONDS = 2
_CURVE_SECONDS = 600
_HOLDERS = 10
# A CUDA context and the usual libraries take less than this.
_USUAL_OUTSIDE_BYTES = 2 << 30
# A smaller remainder is the driver's own overhead, not another process.
_MIN_CONTEXT_BYTES = 64 << 20


def examine(
    facts: OomFacts,
    process: Process,
    device: Device,
    capacity_bytes: int,
    record_dir: Path,
    frame: types.FrameType | None,
    stopped_threads: list[int],
    tensors_are_unchanged: bool,
) -> OomReport:
    figures = facts.figures
    found, history = None, []
    if tensors_are_unchanged:
        with suppress(Exception):  # the rest of the report is worth more than nothing
            found = find(
                lambda own, _: own == device.name,
                frame,
                _SEARCH_SECONDS,
                stopped_threads=stopped_threads,
            )
    with suppress(OSError, BadRecordError, KeyError):
        path = record_dir / (process.process_uid + SUFFIX)
        history = call_with_timeout(lambda: read_history(path), 1).devices[device]
    history = [sample for sample in history if sample.unix_seconds <= facts.unix_ns // 10**9]

    tensor_bytes = figures["allocated_bytes"] - figures.get("graph_pool_requested_bytes", 0)
    parts = _tensor_parts(tensor_bytes, found)
    parts[verdict.POOLS] = figures.get("graph_pool_bytes", 0)
    if idle := figures.get("user_pool_bytes", 0) - figures.get("user_pool_requested_bytes", 0):
        parts[verdict.MEM_POOLS] = min(
            idle, max(0, figures["reserved_bytes"] - sum(parts.values()))
        )
    parts[verdict.CACHE] = max(0, figures["reserved_bytes"] - sum(parts.values()))
    outside_bytes, neighbours = None, dict[str, int]()
    if tensors_are_unchanged:
        outside_bytes, neighbours = _host_usage(facts, process, device, record_dir)
    rest_bytes = max(0, capacity_bytes - facts.free_bytes - figures["reserved_bytes"])
    parts |= _split_remainder(rest_bytes, outside_bytes, sum(neighbours.values()))
    parts[verdict.FREE] = facts.free_bytes

    limit_bytes = figures.get("limit_bytes")
    under_limit = capacity_bytes if limit_bytes is None else limit_bytes - figures["reserved_bytes"]
    is_limited = limit_bytes is not None and under_limit <= facts.free_bytes
    evidence = verdict.Evidence(
        requested_bytes=facts.requested_bytes,
        ceiling_bytes=limit_bytes or 0 if is_limited else capacity_bytes,
        spare_bytes=min(facts.free_bytes, under_limit),
        is_limited=is_limited,
        parts=parts,
        tensor_bytes=tensor_bytes,
        floors=[[*scale, figures["allocated_bytes"]] for scale in facts.floors],
        collection=found.largest_collection if found else None,
        was_searched=found is not None and found.has_graphs,
        segments_expand=_segments_expand(),
        leak_rate=leak_rate(history),
        history_seconds=seconds_of(history),
    )
    name, reason, next_step = verdict.judge(evidence)
    return OomReport(
        process=process,
        device=device,
        unix_seconds=facts.unix_ns // 10**9,
        number=figures["ooms"],
        requested_bytes=facts.requested_bytes,
        capacity_bytes=capacity_bytes,
        limit_bytes=limit_bytes,
        parts=parts,
        neighbours=neighbours,
        holders=[_shortened(row._stored()) for row in found.holders[:_HOLDERS]] if found else [],
        curve=_curve(history),
        verdict=name,
        reason=printable(reason)[:1000],
        next_step=next_step,
    )


def _segments_expand() -> bool:
    options = ",".join(os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_"))
    return "expandable_segments:True" in options.replace(" ", "")


def _shortened(holding: Holding) -> Holding:
    return replace(holding, held_by=printable(holding.held_by)[:300])


def _tensor_parts(tensor_bytes: int, found: Findings | None) -> dict[str, int]:
    if found is None:
        return {verdict.TENSORS: tensor_bytes}
    parts = {}
    for role in (PARAMETER, *[GRADIENT] * found.has_gradients, STATE):
        # Some may lie in a graph's pool, or be another process's.
        parts[role] = min(found.bytes_by_role[role], tensor_bytes)
        tensor_bytes -= parts[role]
    return parts | {verdict.OTHER_TENSORS: tensor_bytes}


def _split_remainder(rest_bytes: int, outside_bytes: int | None, watched: int) -> dict[str, int]:
    """Divides what is neither free nor reserved by this process's torch. That figure dates from the
    OOM. Other processes have run on since, so only this one's share is taken from NVML.
    """
    if outside_bytes is None:
        others = {verdict.OTHERS: min(rest_bytes, watched)} if watched else {}
        return others | {verdict.EITHER: rest_bytes - sum(others.values())}
    others_bytes = rest_bytes - outside_bytes
    others_bytes = others_bytes if others_bytes >= _MIN_CONTEXT_BYTES else 0
    return {verdict.OUTSIDE: rest_bytes - others_bytes, verdict.OTHERS: others_bytes}


def _host_usage(
    facts: OomFacts, process: Process, device: Device, record_dir: Path
) -> tuple[int | None, dict[str, int]]:
    """What this process holds outside torch, if that can be known, and its watched neighbours."""
    entries = [Entry(Record(process, 0, True, {device: facts.figures}), True, 0)]
    with suppress(OSError):
        listed = call_with_timeout(lambda: read_folder(record_dir, float("inf")), 1).entries
        entries += [e for e in listed if e.record.process.process_uid != process.process_uid]
    host = join(entries, Nvml())
    own, *others = (row for row in host.rows if row.device.uuid == device.uuid)
    watched = {
        row.entry.record.process.describe(): row.figures.get(
            "driver_bytes", row.figures["reserved_bytes"]
        )
        for row in others
        if "reserved_bytes" in row.figures
    }
    gpu = next((gpu for gpu in host.gpus or () if gpu.uuid == device.uuid), None)
    own_bytes, reserved_bytes = own.figures.get("driver_bytes"), facts.figures["reserved_bytes"]
    if own_bytes is None and gpu:
        # With no PID to go by, the one process of about the right size is this one.
        sizes = [n for _, n in gpu.processes if 0 <= n - reserved_bytes <= _USUAL_OUTSIDE_BYTES]
        own_bytes = sizes[0] if len(sizes) == 1 else None
    return None if own_bytes is None else max(0, own_bytes - reserved_bytes), watched


def _curve(history: list[DeviceSample]) -> list[list[int]]:
    start = history[-1].unix_seconds - _CURVE_SECONDS if history else 0
    return [[s[0], s[1], s[2], s[3]] for s in history if s.unix_seconds > start]
