"""Gathers all that is known of an OOM into a report."""

import os
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from memwatch._holders.finding import UNKNOWN_PATH, Findings, Held, find
from memwatch._holders.roots import Start
from memwatch._holders.tensors import GRADIENT, PARAMETER, STATE
from memwatch._postmortem import awaiting, stack, tensors
from memwatch._postmortem import evidence as part
from memwatch._postmortem.evidence import Evidence, SiteUse
from memwatch._postmortem.foreign import Failure
from memwatch._postmortem.sharing import Sharing, read_sharing
from memwatch._postmortem.verdict import judge
from memwatch._profile.profile import Profile
from memwatch._record.context import FALLBACK_BYTES
from memwatch._record.history import DeviceSample, floors_of
from memwatch._record.layout import SUFFIX, BadRecordError, Device, Process
from memwatch._record.oom import Holding, OomReport
from memwatch._record.reader import read_history
from memwatch._record.trend import find_leak
from memwatch._runtime import counting, libraries, profiling
from memwatch._shim.library import OomFacts
from memwatch._text import printable
from memwatch._threads import call_with_timeout

_SEARCH_SECONDS = 2
_CURVE_SECONDS = 600
_ROWS = 10
_FULL_BYTES = 512 << 20  # with less free, a library's vague error is taken for lack of memory
# These map GPU memory themselves, and refuse to work with expandable segments.
_FOES_OF_EXPANDING = (
    "torch_memory_saver",
    "vllm.device_allocator.cumem",
    "megatron.core.inference.unified_memory",
)


class Scene(NamedTuple):
    """Where the job was."""

    start: Start
    stopped_threads: list[int]
    is_unchanged: bool  # whether its tensors are still those of the OOM
    failure: Failure | None = None
    context_bytes: int | None = None  # if the context was measured


def examine(
    facts: OomFacts, scene: Scene, process: Process, device: Device, record_dir: Path
) -> OomReport | None:
    """None if a library's error turns out not to be for lack of memory."""
    figures, shim = facts.figures, counting.library()
    capacity_bytes, is_used = device.capacity_bytes or 0, figures["reserved_bytes"] > 0
    sharing, pools = Sharing(None, {}, {}, None), dict[str, int]()
    context_bytes = scene.context_bytes or FALLBACK_BYTES
    if scene.is_unchanged:
        pools = _ask_libraries(facts.device) if is_used else {}
        sharing = read_sharing(
            figures, sum(pools.values()), context_bytes, process, device, record_dir
        )
    free_bytes = facts.free_bytes
    if scene.failure:
        if not scene.failure.is_certain and (
            sharing.free_bytes is None or sharing.free_bytes > _FULL_BYTES
        ):
            return None
        free_bytes = sharing.free_bytes or 0

    has_ages = scene.is_unchanged and profiling.mode != "off"
    ages = shim.read_ages(facts.device) if has_ages else []
    sites = tensors.read_sites(facts, ages) if profiling.mode != "off" else {}
    found = _search(facts, scene, device, sites) if scene.is_unchanged else None
    history = _history(facts, process, device, record_dir)

    tensor_bytes = figures["allocated_bytes"] - figures.get("graph_pool_requested_bytes", 0)
    parts = _torchs_parts(figures, tensor_bytes, found)
    parts |= sharing.split(max(0, capacity_bytes - free_bytes - figures["reserved_bytes"]))
    parts[part.FREE] = free_bytes
    limit_bytes = figures.get("limit_bytes")
    under_limit = capacity_bytes if limit_bytes is None else limit_bytes - figures["reserved_bytes"]
    is_limited = limit_bytes is not None and under_limit <= free_bytes and not scene.failure
    ceiling_bytes = limit_bytes or 0 if is_limited else capacity_bytes

    asker, uses = sites.get(facts.site), list(dict.fromkeys(sites.values()))
    piles = tensors.pile_up(found.held, sites) if found else []
    may_try_cycles = found is not None and found.has_gradients
    gaps = shim.read_gaps(facts.device) if scene.is_unchanged and is_used else []
    has_foes = any(name in sys.modules for name in _FOES_OF_EXPANDING)
    evidence = Evidence(
        requested_bytes=facts.requested_bytes,
        ceiling_bytes=ceiling_bytes,
        spare_bytes=under_limit if is_limited else free_bytes,
        is_limited=is_limited,
        parts=parts,
        tensor_bytes=tensor_bytes,
        floors=[[*scale, figures["allocated_bytes"]] for scale in facts.floors],
        leak=find_leak(floors_of(history)),
        failed_library=scene.failure.library if scene.failure else None,
        asker=asker,
        asking_stack=asker.site.stack if asker else stack.stack_of(scene.start),
        asked_bytes=facts.tensor_bytes,
        is_evaluating=stack.is_evaluating(scene.start),
        running_code=stack.RunningCode.of(scene.start),
        running_parameters=stack.running_parameters(scene.start),
        now=figures["allocations"],
        step_ends=facts.step_ends,
        sites=uses,
        piles=piles,
        was_searched=found is not None and found.has_graphs and found.is_complete,
        cycles=tensors.find_cycles(piles, ceiling_bytes // 10) if may_try_cycles else {},
        gaps=[(gap, sites.get(gap.site)) for gap in gaps],
        stream=facts.stream,
        may_expand=not (facts.has_expandable_segments or has_foes),
        ignored_variable=None if facts.has_expandable_segments else _variable_that_expands(),
        context_bytes=context_bytes,
        libraries=pools,
        silent_libraries=libraries.silent_libraries(facts.device) if scene.is_unchanged else [],
        neighbours=sharing.neighbours,
        other_ranks=sharing.other_ranks,
    )
    evidence.awaits_backward = bool(facts.is_in_backward) or awaiting.is_backward_coming(
        evidence, scene.start, bool(facts.is_recorded)
    )
    awaiting.mark_awaited_piles(evidence, scene.start)
    name, reason, next_step = judge(evidence)
    lines = Profile(device.name, "now", tuple(use.site for use in uses), 0).by("line")
    return OomReport(
        process=process,
        device=device,
        unix_seconds=facts.unix_ns // 10**9,
        number=figures["ooms"] + bool(scene.failure),
        requested_bytes=facts.requested_bytes,
        capacity_bytes=capacity_bytes,
        limit_bytes=limit_bytes,
        parts=parts,
        neighbours=sharing.neighbours,
        holders=_holders(found, evidence) if found else [],
        curve=_curve(history),
        verdict=name,
        reason=printable(reason)[:1500],
        next_step=printable(next_step),
        failed_library=evidence.failed_library,
        asked_by=_asked_by(evidence),
        lacking_bytes=None if scene.failure else evidence.lacking_bytes,
        lines=dict([*lines.items()][:_ROWS]),
        libraries=pools,
    )


def _ask_libraries(gpu: int) -> dict[str, int]:
    """On another thread, since one may wait for a lock that the job holds."""
    with suppress(TimeoutError):
        return call_with_timeout(lambda: libraries.library_bytes(gpu), 1)
    return {}


def _search(
    facts: OomFacts, scene: Scene, device: Device, sites: dict[int, SiteUse]
) -> Findings | None:
    def allocated_by(block: Held) -> str | None:
        use = sites.get(block.site)
        module = profiling.describe_module(block.site) if profiling.shows_modules else None
        return module or (use.site.line if use else None)

    with suppress(Exception):  # the rest of the report is worth more than nothing
        return find(
            lambda own, _: own == device.name,
            scene.start,
            _SEARCH_SECONDS,
            allocated_by,
            scene.stopped_threads,
            expected_bytes=facts.figures["allocated_bytes"],
        )
    return None


def _asked_by(evidence: Evidence) -> str | None:
    place = stack.describe(evidence.asking_stack)
    site = evidence.asker.site if evidence.asker else None
    module = f"module {site.module}" if site and site.module and site.phase != "optimizer" else ""
    about = ", ".join(filter(None, (site.phase if site else "", module)))
    return place and printable(place + f" ({about})" * bool(about))[:600]


def _history(
    facts: OomFacts, process: Process, device: Device, record_dir: Path
) -> list[DeviceSample]:
    with suppress(OSError, BadRecordError, KeyError):
        path = record_dir / (process.process_uid + SUFFIX)
        history = call_with_timeout(lambda: read_history(path), 1).devices[device]
        return [sample for sample in history if sample.unix_seconds <= facts.unix_ns // 10**9]
    return []


def _variable_that_expands() -> str | None:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(name, "").replace(" ", ""):
            return name
    return None


def _holders(found: Findings, evidence: Evidence) -> list[Holding]:
    """With what the search could not name, but a cycle or a line can."""
    rows = [row._stored() for row in found.holders[:_ROWS]]
    cycle = next(iter(evidence.cycles.values()), None)
    for number, row in enumerate(rows):
        is_garbage = cycle and row.held_by == UNKNOWN_PATH.exact
        held_by = f"garbage in a reference cycle, through {cycle}" if is_garbage else row.held_by
        rows[number] = replace(row, held_by=printable(held_by)[:300])
    sizes, counts = Counter[str](), Counter[str]()
    for use in evidence.sites:
        sizes[use.site.line] += use.site.size_bytes
        counts[use.site.line] += use.site.count
    by_number = {use.number: use.site.line for use in evidence.sites}
    for block in evidence.blocks:
        if line := by_number.get(block.site):
            sizes[line] -= block.size_bytes
            counts[line] -= 1
    holder = "C++ code alone" if evidence.was_searched else "what the search did not reach"
    rows += (
        Holding(size_bytes, max(1, counts[line]), None, None, holder, line)
        for line, size_bytes in sizes.most_common(3)
        if 20 * size_bytes >= evidence.tensor_bytes > 0 and counts[line] > 0
    )
    return sorted(rows, key=lambda row: -row.size_bytes)[:_ROWS]


def _torchs_parts(
    figures: dict[str, int], tensor_bytes: int, found: Findings | None
) -> dict[str, int]:
    parts = {}
    if found:
        for role in (PARAMETER, *[GRADIENT] * found.has_gradients, STATE):
            # Some may lie in a graph's pool, or be another process's.
            parts[role] = min(sum(b.size_bytes for b in found.held if b.role == role), tensor_bytes)
            tensor_bytes -= parts[role]
    parts[part.OTHER_TENSORS if found else part.TENSORS] = tensor_bytes
    parts[part.POOLS] = figures.get("graph_pool_bytes", 0)
    rest_bytes = max(0, figures["reserved_bytes"] - sum(parts.values()))
    if idle := figures.get("user_pool_bytes", 0) - figures.get("user_pool_requested_bytes", 0):
        parts[part.MEM_POOLS] = min(idle, rest_bytes)
    return parts | {part.CACHE: rest_bytes - parts.get(part.MEM_POOLS, 0)}


def _curve(history: list[DeviceSample]) -> list[list[int]]:
    start = history[-1].unix_seconds - _CURVE_SECONDS if history else 0
    return [[s[0], s[1], s[2], s[3]] for s in history if s.unix_seconds > start]
