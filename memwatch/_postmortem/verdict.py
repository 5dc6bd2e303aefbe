"""Chooses the cause of an OOM and its cures. docs/out-of-memory.md has the rules in words."""

from typing import NamedTuple

from memwatch._postmortem import growth, leftovers
from memwatch._postmortem.cures import CURES
from memwatch._postmortem.evidence import (
    CACHE,
    EITHER,
    MEM_POOLS,
    OTHERS,
    OUTSIDE,
    POOLS,
    Cause,
    Evidence,
    passes_through,
)
from memwatch._postmortem.oversize import outlier, oversize
from memwatch._postmortem.unusable import unusable
from memwatch._sizes import format_size

MAX_NEXT_STEP_LENGTH = 450


class Verdict(NamedTuple):
    name: str
    reason: str
    next_step: str


def judge(evidence: Evidence) -> Verdict:
    cause = _cause(evidence)
    return Verdict(cause.verdict, f"{cause.reason} {_sum(evidence)}", _next_step(cause, evidence))


def _cause(evidence: Evidence) -> Cause:
    if evidence.requested_bytes <= evidence.ceiling_bytes:
        least_bytes = max(evidence.enough_bytes, evidence.parts.get(POOLS, 0))
        leaks = (c for c in leftovers.leftovers(evidence) if c.size_bytes >= least_bytes)
        others = (c for c in unusable(evidence) if not _is_a_side_effect(c, evidence))
        if cause := next(leaks, None) or next(others, None):
            # Outputs that an epoch collects are not to blame for a batch that dwarfs them.
            larger = (each for each in outlier(evidence) if each.size_bytes >= cause.size_bytes)
            return next(larger, cause) if cause.key == "collected" else cause
        if doubt := _doubt(evidence):
            return doubt
    return next(oversize(evidence))


def _is_a_side_effect(cause: Cause, evidence: Evidence) -> bool:
    """Any step that fills the GPU leaves some fragments. They are to blame if like steps fitted."""
    if (
        cause.verdict != "fragmentation"
        or 4 * cause.size_bytes >= evidence.ceiling_bytes
        or not evidence.asker
    ):
        return False
    has_fitted = evidence.step_ends[0] > 0 or evidence.asker.usual_bytes is not None
    return not has_fitted or any(outlier(evidence))


def _doubt(evidence: Evidence) -> Cause | None:
    has_risen = any(rise >= evidence.enough_bytes for _, rise in growth.floor_rises(evidence))
    # A profile rules a leak out if no line has many blocks alive.
    repeated_bytes = sum(use.site.size_bytes for use in growth.repeated_sites(evidence))
    may_leak = has_risen and (not evidence.sites or repeated_bytes >= evidence.enough_bytes)
    if may_leak and not evidence.was_searched:
        reason = (
            "Use rose steadily, as in a leak or one long step. The tensors could not all be "
            "searched to tell which: that needs a job that waits, no other thread at work, and "
            "torch 2.10 or newer."
        )
        return Cause("unclear", "leak or step", 0, reason)
    if evidence.tensor_bytes + evidence.requested_bytes < 0.65 * evidence.ceiling_bytes:
        return Cause(
            "unclear", "nothing", 0, "No one part of the GPU is large enough to explain it."
        )
    return None


def _sum(evidence: Evidence) -> str:
    """Figures that add up to the ceiling."""
    outside = () if evidence.is_limited else (OUTSIDE, OTHERS, EITHER)
    sizes = {name: evidence.parts.get(name, 0) for name in (POOLS, MEM_POOLS, CACHE, *outside)}
    # Tensors in a graph's pool are part of that.
    sizes = {"tensors": evidence.tensor_bytes, **sizes}
    taken = " + ".join(f"{name} {format_size(size)}" for name, size in sizes.items() if size)
    whole = "the memory fraction's" if evidence.is_limited else "the GPU's"
    left = (
        f"{format_size(max(0, evidence.spare_bytes))} of {whole} "
        f"{format_size(evidence.ceiling_bytes)}"
    )
    text = f"In all, {taken or 'nothing in use'} left {left}"
    if evidence.failed_library:
        return f"{text}."
    if not evidence.lacking_bytes:  # it has been freed since, or the driver could not give it whole
        return f"{text}, and the driver refused the request all the same."
    return f"{text}: {format_size(evidence.lacking_bytes)} short of the request."


def _next_step(cause: Cause, evidence: Evidence) -> str:
    stack = *evidence.asking_stack, *(cause.site.stack if cause.site else ())
    names = {
        "holder": cause.holder[:60],
        "line": cause.site.line[:60] if cause.site else "that line",
    }
    fitting = [
        cure
        for cure in CURES
        if cure.cause == cause.key
        and (not cure.file or passes_through(stack, cure.file, cure.function))
    ]
    sentences: list[str] = []
    for cure in fitting[:2]:
        text, freed_bytes = cure.text.format_map(names), int(cure.share * cause.size_bytes)
        text = f"Or {text[0].lower()}{text[1:]}" if sentences else text
        about = "about " * (cure.share < 1)
        sentences.append(
            f"{text} (frees {about}{format_size(freed_bytes)})." if freed_bytes else f"{text}."
        )
    fragments = (c for c in unusable(evidence) if c.key.endswith("expandable") and c != cause)
    if cause.verdict == "too large" and (other := next(fragments, None)):
        sentences.append(f"Expandable segments would free {format_size(other.size_bytes)} more.")
    if evidence.lacking_bytes:
        sentences.append(f"At least {format_size(evidence.lacking_bytes)} was lacking.")
    return " ".join(sentences)[:MAX_NEXT_STEP_LENGTH]
