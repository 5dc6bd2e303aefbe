"""Gathers the findings of an OOM from the shim, the driver and a search of the job's objects."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import torch

from memwatch._backends.spaces import find_space
from memwatch._errors import describe, warn
from memwatch._holders.finding import Found, Held, find
from memwatch._holders.references import References
from memwatch._holders.roots import Start
from memwatch._postmortem.facts import awaiting, piles, stack
from memwatch._postmortem.facts.cache import measure_cache
from memwatch._postmortem.facts.evidence import Evidence, SiteUse
from memwatch._postmortem.facts.growth import measure_trend
from memwatch._postmortem.facts.holders import HolderFinder
from memwatch._postmortem.facts.job import describe_job, largest_tensors
from memwatch._postmortem.facts.keeping import Keeping
from memwatch._postmortem.facts.models import Models, parameters_of
from memwatch._postmortem.facts.origins import Origins
from memwatch._postmortem.facts.request import describe_request
from memwatch._postmortem.facts.sharing import Sharing, read_sharing
from memwatch._postmortem.facts.unread import find_unread
from memwatch._postmortem.foreign import Failure
from memwatch._profile.profile import Profile
from memwatch._record import findings as part
from memwatch._record.context import FALLBACK_BYTES, UNKNOWN
from memwatch._record.findings import Cache, Findings, Gpu, Request
from memwatch._record.history import DeviceSample, floors_of
from memwatch._record.layout import Device, Process
from memwatch._record.trend import find_leak
from memwatch._runtime import counting, libraries, profiling, sources
from memwatch._runtime.libraries import BASELINE, Outside
from memwatch._shim.library import OomFacts
from memwatch._text import printable
from memwatch._threads import call_with_timeout

_SEARCH_SECONDS = 2
_FULL_BYTES = 512 << 20  # with less free, a library's vague error is taken for lack of memory
_LINES = 10


class Scene(NamedTuple):
    """Where the job was."""

    start: Start
    stopped_threads: list[int]
    is_unchanged: bool  # whether its tensors are still those of the OOM
    stacks: dict[int, list[CodeType]]  # the code that each thread was running, if that is known
    failure: Failure | None = None


class Gathered(NamedTuple):
    findings: Findings
    held: list[Held]  # every tensor that was found
    sites: dict[int, SiteUse]
    lines: dict[str, int]  # those that hold the most


def gather(
    facts: OomFacts,
    scene: Scene,
    process: Process,
    device: Device,
    record_dir: Path,
    history: list[DeviceSample],
) -> Gathered | None:
    """None if a library's error turns out not to be for lack of memory."""
    sharing, outside = Sharing(None, {}, {}, None), Outside({}, {})
    if scene.is_unchanged:
        if facts.figures["reserved_bytes"]:
            outside = _measure_outside(facts.device)
        context_bytes = outside.context_bytes or FALLBACK_BYTES
        sharing = read_sharing(
            facts.figures, outside.pool_bytes, context_bytes, process, device, record_dir
        )
    is_full = sharing.free_bytes is not None and sharing.free_bytes <= _FULL_BYTES
    if scene.failure and not (scene.failure.is_certain or is_full):
        return None

    has_profile = profiling.mode != "off"
    ages = counting.library().read_ages(facts.device) if scene.is_unchanged and has_profile else []
    sites = piles.read_sites(facts, ages) if has_profile else {}
    references = References()
    found = _search(scene, device, references) if scene.is_unchanged else None
    gpu = _describe_gpu(facts, scene, device, sharing, outside, sites, found)
    notable_bytes = gpu.ceiling_bytes // 10
    if found and _freed_since(facts) > notable_bytes:
        found = found._replace(is_complete=False)  # what held those tensors is past finding
    held = found.held if found else []
    if found and found.has_gradients:  # so no other thread is at work
        held = piles.name_orphans(held, notable_bytes, was_searched=found.is_complete)

    uses = list(dict.fromkeys(sites.values()))
    traced = (use.traced._replace(size_bytes=use.site.size_bytes) for use in uses)
    lines = Profile(device.name, "now", tuple(traced), 0).by("line")
    lines = dict([*lines.items()][:_LINES])
    origins = Origins(sources.gatherer().lines_of)
    try:
        with torch._C.DisableTorchFunction():
            models = Models(scene.start)
            evidence = _evidence_of(facts, scene, gpu, sites, held, found, history, models)
            findings = _measure(facts, scene, gpu, evidence, Keeping(references), models, origins)
    except Exception as error:  # the GPU's parts are worth more than nothing
        warn(f"Cannot examine the job for its OOM report. {describe(error)}")
        failed_library = scene.failure.library if scene.failure else None
        request = Request(facts.requested_bytes, facts.requested_bytes, failed_library)
        findings = Findings(request, gpu, was_searched=False)
    frames = {use.traced.line: use.traced.frame for use in uses}
    texts = {printable(line): origins.text_of(frames[line]) for line in lines if line in frames}
    return Gathered(replace(findings, line_texts=texts), held, sites, lines)


def _evidence_of(
    facts: OomFacts,
    scene: Scene,
    gpu: Gpu,
    sites: dict[int, SiteUse],
    held: list[Held],
    found: Found | None,
    history: list[DeviceSample],
    models: Models,
) -> Evidence:
    asker = sites.get(facts.site)
    return Evidence(
        ceiling_bytes=gpu.ceiling_bytes,
        tensor_bytes=gpu.tensor_bytes,
        parts=gpu.parts,
        floors=[[*scale, facts.figures["allocated_bytes"]] for scale in facts.floors],
        leak=find_leak(floors_of(history)),
        asker=asker,
        asking_stack=asker.site.stack if asker else stack.stack_of(scene.start),
        running_code=stack.RunningCode.of(scene.start),
        running_parameters=frozenset(id(p) for m in models.running[:1] for p in parameters_of(m)),
        now=facts.figures["allocations"],
        step_ends=facts.step_ends,
        sites=list(dict.fromkeys(sites.values())),
        piles=piles.pile_up(held, sites),
        was_searched=found is not None and found.has_graphs and found.is_complete,
    )


def _measure(
    facts: OomFacts,
    scene: Scene,
    gpu: Gpu,
    evidence: Evidence,
    keeping: Keeping,
    models: Models,
    origins: Origins,
) -> Findings:
    start = scene.start
    evidence.awaits_backward = bool(facts.is_in_backward) or awaiting.is_backward_coming(
        evidence, start, models, bool(facts.is_recorded)
    )
    awaiting.mark_awaited_piles(evidence, start, models)
    job = describe_job(facts, start, scene.stacks, evidence, models)
    finder = HolderFinder(evidence, keeping, models.optimized, origins)
    others = "C++ code alone" if evidence.was_searched else "what the search did not reach"
    failed_library = scene.failure.library if scene.failure else None
    return Findings(
        request=describe_request(facts, failed_library, start, evidence, origins),
        gpu=gpu,
        job=job,
        trend=measure_trend(evidence),
        holders=finder.find("other threads' calls" if job.threads > 1 else others),
        tensors=[*largest_tensors(evidence, origins)],
        unread=find_unread(start, evidence, keeping, finder.copies, origins),
        was_searched=evidence.was_searched,
    )


def _measure_outside(gpu: int) -> Outside:
    """On another thread, since a library may wait for a lock that the job holds."""
    with suppress(TimeoutError):
        return call_with_timeout(lambda: libraries.measure_outside(gpu), 1)
    return Outside({}, {})


def _search(scene: Scene, device: Device, references: References) -> Found | None:
    with suppress(Exception):  # the rest of the report is worth more than nothing
        return find(
            lambda own, _: own == device.name,
            scene.start,
            _SEARCH_SECONDS,
            scene.stopped_threads,
            references=references,
        )
    return None


def _freed_since(facts: OomFacts) -> int:
    """A report at exit comes after the job's `finally` blocks, and perhaps after a collection."""
    allocated_bytes, *_ = counting.library().read_snapshot(facts.device)
    return int(facts.figures["allocated_bytes"] - allocated_bytes)


def _describe_gpu(
    facts: OomFacts,
    scene: Scene,
    device: Device,
    sharing: Sharing,
    outside: Outside,
    sites: dict[int, SiteUse],
    found: Found | None,
) -> Gpu:
    figures, capacity_bytes = facts.figures, device.capacity_bytes or 0
    reserved_bytes, limit_bytes = figures["reserved_bytes"], figures.get("limit_bytes")
    free_bytes = (sharing.free_bytes or 0) if scene.failure else facts.free_bytes
    tensor_bytes = figures["allocated_bytes"] - figures.get("graph_pool_requested_bytes", 0)
    parts = _torchs_parts(figures, tensor_bytes, found)
    parts |= sharing.split(max(0, capacity_bytes - free_bytes - reserved_bytes))
    parts[part.FREE] = free_bytes
    # An allocator with no segments has the driver's pool, and limits only what is allocated.
    variable = find_space(device.name).backend.settings_variable
    limited_bytes = reserved_bytes if variable else figures["allocated_bytes"]
    under_limit = capacity_bytes if limit_bytes is None else limit_bytes - limited_bytes
    is_limited = limit_bytes is not None and under_limit <= free_bytes and not scene.failure
    kinds: dict[str, int] = {}
    for use in set(sites.values()):
        kinds[use.site.kind] = kinds.get(use.site.kind, 0) + use.site.size_bytes
    has_gaps = scene.is_unchanged and reserved_bytes > 0
    gaps = counting.library().read_gaps(facts.device) if has_gaps else []
    cache_bytes = parts[part.CACHE]
    if variable:
        cache = measure_cache(facts, gaps, sites, cache_bytes, variable)
    else:
        cache = Cache(idle_bytes=cache_bytes, usable_bytes=cache_bytes if is_limited else 0)
    return Gpu(
        ceiling_bytes=(limit_bytes or 0) if is_limited else capacity_bytes,
        spare_bytes=under_limit if is_limited else free_bytes,
        tensor_bytes=tensor_bytes,
        parts=parts,
        is_limited=is_limited,
        kinds=kinds,
        kept_bytes=facts.kept_bytes,
        cache=cache,
        context_bytes=outside.context_bytes or FALLBACK_BYTES,
        libraries={n: size for n, size in outside.sizes.items() if n not in (*BASELINE, UNKNOWN)},
        silent_libraries=libraries.silent_libraries() if scene.is_unchanged else [],
        outside={name: size for name, size in outside.sizes.items() if size},
        outside_lines={name: printable(line) for name, line in outside.lines.items()},
        neighbours=sharing.neighbours,
        other_ranks=sharing.other_ranks,
    )


def _torchs_parts(
    figures: dict[str, int], tensor_bytes: int, found: Found | None
) -> dict[str, int]:
    parts = {}
    if found:
        roles = [part.PARAMETER, part.GRADIENT, part.STATE]
        for role in roles if found.has_gradients else roles[::2]:
            # Some may lie in a graph's pool, or be another process's.
            parts[role] = min(sum(b.size_bytes for b in found.held if b.role == role), tensor_bytes)
            tensor_bytes -= parts[role]
    parts[part.OTHER_TENSORS if found else part.TENSORS] = tensor_bytes
    parts[part.POOLS] = figures.get("graph_pool_bytes", 0)
    rest_bytes = max(0, figures["reserved_bytes"] - sum(parts.values()))
    if idle := figures.get("user_pool_bytes", 0) - figures.get("user_pool_requested_bytes", 0):
        parts[part.MEM_POOLS] = min(idle, rest_bytes)
    return parts | {part.CACHE: rest_bytes - parts.get(part.MEM_POOLS, 0)}
