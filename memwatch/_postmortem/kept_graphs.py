"""Leaks that are an earlier batch's autograd graph."""

from collections.abc import Iterator
from itertools import takewhile

from memwatch._holders import roots
from memwatch._holders.tensors import GRADIENT
from memwatch._postmortem.evidence import (
    Cause,
    Evidence,
    Pile,
)
from memwatch._postmortem.leaks import leak, plain_piles
from memwatch._record.profile import Frame, Site
from memwatch._sizes import format_size


def _is_asked_again(evidence: Evidence, pile: Pile) -> bool:
    """Whether the call of a model that made it is running again."""

    def caller_of(site: Site) -> list[Frame]:
        return [*takewhile(lambda frame: "_call_impl" not in frame.function, site.stack)]

    if not (asker := evidence.asker) or not asker.ever_count or asker.site.phase != "forward":
        return False
    caller = caller_of(asker.site)
    is_the_same_call = any(use.site.module and caller_of(use.site) == caller for use in pile.sites)
    return asker in pile.sites or (is_the_same_call and pile.path.source != roots.CALL)


def _is_awaited(pile: Pile, evidence: Evidence) -> bool:
    """As a generator's output is, which outlives the steps of its critic."""
    is_a_variable = evidence.awaits_backward and pile.path.exact == pile.path.root
    return is_a_variable and evidence.running_code.reads_ahead(pile.path.root.__eq__)


def earlier_graphs(evidence: Evidence) -> Iterator[Cause]:
    last_end, end_before = evidence.step_ends
    # With no optimizer, a gradient's birth still marks a backward pass.
    backward = [block.birth for block in evidence.blocks if block.role == GRADIENT]
    for pile in (pile for pile in plain_piles(evidence) if pile.is_graph and pile.births):
        first, last, size = min(pile.births), max(pile.births), format_size(pile.size_bytes)
        is_one_graph = len({block.owner_id for block in pile.blocks}) == 1
        is_asked_again = _is_asked_again(evidence, pile)
        ages = (use.age for use in pile.sites if use.age)
        is_run_again = is_asked_again or any(
            a.earlier_bytes and a.last_birth > last_end for a in ages
        )
        is_stale = first <= last_end or (is_one_graph and first < max(backward, default=0))
        state = pile.blocks[0].carrier
        spans_steps = any(first <= end < last for end in (end_before, *backward))
        leads_on = is_stale and is_run_again and state != pile.path
        if is_one_graph and 2 * len(pile.sites) <= len(pile.blocks) and (spans_steps or leads_on):
            reason = (
                "An autograd graph is carried from step to step by "
                f"{state.text(as_pattern=False)}, "
                f"and has grown to {size}."
            )
            yield leak("carried graph", pile.size_bytes, reason, state.exact, pile.main_site)
        elif (
            (first <= end_before and not _is_awaited(pile, evidence))
            or (is_stale and is_run_again)
            or (is_asked_again and not evidence.awaits_backward and pile.path.source != roots.CALL)
        ):
            reason = (
                f"The autograd graph of an earlier batch, of {size}, is still held by {pile.name}. "
                "No backward pass has freed it."
            )
            key = "retained graph" if evidence.awaits_backward else "unused graph"
            yield leak(key, pile.size_bytes, reason, pile.path.exact, pile.main_site)
