"""Chooses the cause of an OOM. docs/reports.md gives the rules in words."""

from dataclasses import dataclass
from typing import NamedTuple

from memwatch._holders.finding import Collection
from memwatch._holders.tensors import PARAMETER, STATE
from memwatch._record.trend import LONG_SECONDS, steady_rise
from memwatch._sizes import format_size

# The parts of a GPU, besides the roles that tensors have.
OTHER_TENSORS, TENSORS, POOLS, CACHE = "other tensors", "tensors", "graph pools", "cache"
OUTSIDE, OTHERS, EITHER = "outside torch", "other processes", "outside torch or other processes"
MEM_POOLS, FREE = "memory pools", "free"  # the first is only what is idle in them


@dataclass(frozen=True)
class Evidence:
    requested_bytes: int
    ceiling_bytes: int  # the GPU's capacity, or what the memory fraction allows
    spare_bytes: int  # what could still have been reserved
    is_limited: bool  # by the fraction, sooner than by the GPU
    parts: dict[str, int]
    tensor_bytes: int
    floors: list[list[int]]  # as in OomFacts, each with the level at the OOM added
    collection: Collection | None
    leak_rate: int | None
    history_seconds: int
    was_searched: bool = True  # for what holds the tensors, autograd's graphs included
    segments_expand: bool = False


class Verdict(NamedTuple):
    name: str
    reason: str
    next_step: str


def judge(evidence: Evidence) -> Verdict:
    """The cause is the largest thing without which the request would have fitted."""
    if evidence.requested_bytes > evidence.ceiling_bytes:
        return _too_large(evidence, "The request alone is")
    lacking_bytes = evidence.requested_bytes - evidence.spare_bytes
    enough = max(lacking_bytes, evidence.ceiling_bytes // 10)
    leaked_bytes, leak = _leak(evidence)
    if leak and leaked_bytes >= enough and leaked_bytes > evidence.parts.get(POOLS, 0):
        return leak
    size_bytes, cause = max(_other_causes(evidence), key=lambda pair: pair[0])
    if size_bytes >= enough:
        return cause
    has_risen = any(rise >= enough for _, rise in _rises(evidence))
    if has_risen and not evidence.was_searched:
        return Verdict(
            "unclear",
            "Use rose steadily, as in a leak or one long step. The tensors could not all be "
            "searched to tell which: that needs a job that waits, no other thread at work, and "
            "torch 2.10 or newer.",
            "Try a smaller batch. If that only fails later, it is a leak.",
        )
    if has_risen and evidence.leak_rate:
        return Verdict(
            "unclear",
            f"Use has risen steadily for {evidence.history_seconds} s, which is too short to tell "
            "a leak from one long step, and no variable was found to be collecting tensors.",
            "Try a smaller batch. If that only fails later, it is a leak.",
        )
    if evidence.tensor_bytes + evidence.requested_bytes >= 0.8 * evidence.ceiling_bytes:
        return _too_large(evidence, "The live tensors and the request together are about")
    return Verdict(
        "unclear",
        "No one part of the GPU is large enough to explain it.",
        "Read the report's parts, and run again with MEMWATCH_TIMELINE to see each step.",
    )


def _too_large(evidence: Evidence, subject: str) -> Verdict:
    needed = evidence.requested_bytes
    if needed <= evidence.ceiling_bytes:
        needed += evidence.tensor_bytes
    where = "the memory fraction allows" if evidence.is_limited else "the GPU has"
    activations = (
        evidence.parts.get(OTHER_TENSORS, evidence.tensor_bytes) + evidence.requested_bytes
    )
    return Verdict(
        "too large",
        f"{subject} {format_size(needed)}, and {where} {format_size(evidence.ceiling_bytes)}.",
        "Use a smaller batch or sequence, activation checkpointing, or mixed precision."
        if 2 * activations >= needed
        else "The model and its state are most of that: shard them, or use a smaller type.",
    )


def _rises(evidence: Evidence) -> list[tuple[int, int]]:
    """Each steady rise that leads up to the OOM: where it started, and how far it went."""
    windows = (floors[-length:] for floors in evidence.floors for length in (64, 32, 16, 8))
    return [(min(window), rise) for window in windows if (rise := steady_rise(window))]


def _was_growing(held: Collection, evidence: Evidence) -> bool:
    """One deep forward also makes the floor rise, perhaps beside a cache that filled long ago."""
    parts, margin = evidence.parts, held.size_bytes // 8
    floor_if_full = parts.get(PARAMETER, 0) + parts.get(STATE, 0) + held.size_bytes
    all_else = evidence.tensor_bytes - floor_if_full
    return bool(evidence.leak_rate) or any(
        start + margin <= floor_if_full or rise >= all_else + margin
        for start, rise in _rises(evidence)
        if rise >= margin
    )


def _leak(evidence: Evidence) -> tuple[int, Verdict | None]:
    if (
        (held := evidence.collection)
        and _was_growing(held, evidence)
        and 10 * held.size_bytes >= evidence.ceiling_bytes
    ):
        things = "autograd graphs" if held.has_graphs else "tensors"
        return held.size_bytes, Verdict(
            "leak",
            f"Use kept rising. {held.count_of_items} {things}, of {format_size(held.size_bytes)} "
            f"in all, are held by {held.name}.",
            "Keep .item() or .detach() of each value, and evaluate under torch.no_grad()."
            if held.has_graphs
            else "Stop collecting them, or move them to the CPU.",
        )
    if evidence.leak_rate and evidence.history_seconds >= LONG_SECONDS:
        grown_bytes = evidence.leak_rate * evidence.history_seconds
        return min(grown_bytes, evidence.parts.get(OTHER_TENSORS, evidence.tensor_bytes)), Verdict(
            "leak",
            f"The lowest use has been rising by {format_size(60 * evidence.leak_rate)} a minute.",
            "Look at the largest holders, or run with MEMWATCH_MODULES=1 to see who allocates it.",
        )
    return 0, None


def _other_causes(evidence: Evidence) -> list[tuple[int, Verdict]]:
    causes = {
        CACHE: Verdict(
            "fragmentation",
            "torch has {} free, in pieces that the request cannot use.",
            "Allocate long-lived tensors first, and use fewer streams and sizes."
            if evidence.segments_expand
            else "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        ),
        POOLS: Verdict(
            "graph pools",
            "The pools of CUDA graphs hold {}, which nothing else can use.",
            "Capture graphs into one shared pool, or reset those that are no longer needed.",
        ),
        MEM_POOLS: Verdict(
            "memory pool",
            "The job's own MemPools have {} free, which nothing outside them can use.",
            "Delete each MemPool that is no longer needed, or make it with use_on_oom=True.",
        ),
    }
    if not evidence.is_limited:  # otherwise, what is outside torch takes nothing from the job
        causes[OTHERS] = Verdict(
            "neighbour",
            "Other processes hold {} of this GPU.",
            "Stop them, or choose another GPU. Ranks may be sharing one by mistake.",
        )
        causes[OUTSIDE] = Verdict(
            "unclear",
            "This process holds {} outside torch, where memwatch cannot see.",
            "Look at other GPU libraries in the job, such as NCCL, TensorFlow, JAX or CuPy.",
        )
        causes[EITHER] = Verdict(
            "unclear",
            "{} is held by other processes, or by this one outside torch. The driver does not say.",
            "Run nvidia-smi on the host while the job runs.",
        )
    sizes = {part: evidence.parts.get(part, 0) for part in causes}
    return [
        (sizes[part], cause._replace(reason=cause.reason.format(format_size(sizes[part]))))
        for part, cause in causes.items()
    ]
