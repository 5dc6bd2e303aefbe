"""Memory that holds no tensor and that the request cannot have: torch's own, or someone else's."""

from collections import Counter
from collections.abc import Iterator

from memwatch._postmortem.evidence import (
    CACHE,
    EITHER,
    MEM_POOLS,
    OTHERS,
    OUTSIDE,
    POOLS,
    Cause,
    Evidence,
)
from memwatch._sizes import format_size
from memwatch._text import plural

_HANDLES_BYTES = 256 << 20  # a library that fails by itself has seldom asked for more


def unusable(evidence: Evidence) -> list[Cause]:
    """Those that are large enough, the largest first."""
    causes = [*_in_torch(evidence)]
    if not evidence.is_limited:  # or what is outside torch takes nothing from the job
        causes += _outside_torch(evidence)
    least_bytes = {
        "other ranks": max(1, evidence.lacking_bytes),
        "idle cache": _HANDLES_BYTES,
    }
    enough = (c for c in causes if c.size_bytes >= least_bytes.get(c.key, evidence.enough_bytes))
    return sorted(enough, key=lambda cause: -cause.size_bytes)


def _in_torch(evidence: Evidence) -> Iterator[Cause]:
    size_bytes = evidence.parts.get(POOLS, 0)
    reason = f"The pools of CUDA graphs hold {format_size(size_bytes)}, which nothing else can use."
    yield Cause("graph pools", "graph pools", size_bytes, reason)
    size_bytes = evidence.parts.get(MEM_POOLS, 0)
    reason = (
        f"The job's own MemPools have {format_size(size_bytes)} free, which nothing outside them "
        "can use."
    )
    yield Cause("memory pool", "memory pool", size_bytes, reason)
    idle_bytes = sum(gap.free_bytes for gap, _ in evidence.gaps if not gap.used_bytes)
    if evidence.failed_library and idle_bytes:
        reason = (
            f"torch's cache holds {format_size(idle_bytes)} idle. {evidence.failed_library} "
            "allocates outside torch, and so cannot make it give that back."
        )
        yield Cause("fragmentation", "idle cache", idle_bytes, reason)
    else:
        yield _fragments(evidence)


def _fragments(evidence: Evidence) -> Cause:
    size_bytes, pins = evidence.parts.get(CACHE, 0), Counter[str]()
    for gap, use in evidence.gaps:
        pins[use.site.line if use else ""] += gap.free_bytes
    reason = f"torch has {format_size(size_bytes)} free, in fragments that the request cannot use."
    elsewhere = [gap for gap, _ in evidence.gaps if gap.stream != evidence.stream]
    if is_elsewhere := 2 * (other_bytes := sum(gap.free_bytes for gap in elsewhere)) > size_bytes:
        streams = plural(len({gap.stream for gap in elsewhere}), "other stream")
        reason += f" {format_size(other_bytes)} of it is cached for {streams}."
    named = [
        f"{line} ({format_size(n)})"
        for line, n in pins.most_common(2)
        if line and 5 * n > size_bytes
    ]
    if named:
        reason += f" The segments are pinned by live blocks from {' and '.join(named)}."
    if evidence.ignored_variable:
        reason += (
            f" {evidence.ignored_variable} asks for expandable segments, but they are off. torch "
            "reads only one of its two variables, and only once, so set it before the job starts."
        )
    # Pages of small blocks are as large as their segments, and those that expand do so already.
    helped = sum(g.free_bytes for g, _ in evidence.gaps if g.is_large and not g.is_expandable)
    would_help = evidence.may_expand and (not evidence.gaps or 2 * helped >= size_bytes)
    key = ("other streams" if is_elsewhere else "fragments") + ", expandable" * would_help
    return Cause(
        "fragmentation", key, size_bytes, reason, pins.most_common(1)[0][0] if named else ""
    )


def _outside_torch(evidence: Evidence) -> Iterator[Cause]:
    parts, known_bytes = evidence.parts, sum(evidence.libraries.values())
    for name, size_bytes in evidence.libraries.items():
        reason = f"{name}'s own pool holds {format_size(size_bytes)}, which torch cannot use."
        yield Cause("outside torch", name, size_bytes, reason)

    rest_bytes = parts.get(OUTSIDE, 0) - known_bytes - evidence.context_bytes
    reason = (
        f"Besides its CUDA context, this process holds about {format_size(max(0, rest_bytes))} "
        "outside torch"
    )
    if suspects := evidence.silent_libraries:
        reason += f". In use there, and not saying how much they hold: {', '.join(suspects)}."
        yield Cause("outside torch", suspects[0], rest_bytes, reason)
    else:
        yield Cause(
            "outside torch",
            "unknown library",
            rest_bytes,
            f"{reason}, in no library that memwatch knows.",
        )

    ranks_bytes = sum(evidence.other_ranks.values())
    ranks = ", ".join(sorted(evidence.other_ranks, key=lambda rank: (len(rank), rank))[:8])
    reason = (
        f"Other ranks of this job ({ranks}) hold {format_size(ranks_bytes)} of this rank's GPU."
    )
    yield Cause("neighbour", "other ranks", ranks_bytes, reason)

    size_bytes = parts.get(OTHERS, 0) - ranks_bytes
    reason = f"Other processes hold {format_size(size_bytes)} of this GPU."
    if largest := max(evidence.neighbours, key=evidence.neighbours.__getitem__, default=None):
        reason += f" The largest that memwatch watches is {largest}."
    yield Cause("neighbour", "neighbour", size_bytes, reason)

    size_bytes = parts.get(EITHER, 0) - known_bytes
    reason = (
        f"{format_size(size_bytes)} is held by other processes, or by this one outside torch"
        f"{f' ({suspects[0]} is in use)' if suspects else ''}. The driver does not say."
    )
    yield Cause("unclear", "either", size_bytes, reason)
