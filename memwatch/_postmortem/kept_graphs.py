"""Leaks that are an earlier batch's autograd graph."""

from collections.abc import Iterator
from itertools import takewhile

from memwatch._holders import roots
from memwatch._postmortem.evidence import Cause, Evidence, Pile
from memwatch._postmortem.growth import growing_sites
from memwatch._postmortem.leaks import leak, plain_piles
from memwatch._record.profile import Frame, Site
from memwatch._sizes import format_size


def _has_run_again(pile: Pile, evidence: Evidence) -> bool:
    """Whether the call of a model that made the graph has been made again since."""

    def caller_of(site: Site) -> list[Frame]:
        return [*takewhile(lambda frame: "_call_impl" not in frame.function, site.stack)]

    if any(use.age and use.age.last_allocation > max(pile.births) for use in pile.sites):
        return True
    if not (asker := evidence.asker) or not asker.ever_count or asker.site.phase != "forward":
        return False
    caller = caller_of(asker.site)
    is_the_same_call = any(use.site.module and caller_of(use.site) == caller for use in pile.sites)
    return asker in pile.sites or (is_the_same_call and pile.path.source != roots.CALL)


def earlier_graphs(evidence: Evidence) -> Iterator[Cause]:
    for pile in (pile for pile in plain_piles(evidence) if pile.is_graph and pile.births):
        first, last, size = min(pile.births), max(pile.births), format_size(pile.size_bytes)
        is_one_graph = len({block.owner_id for block in pile.blocks}) == 1
        has_run_again = _has_run_again(pile, evidence)
        is_stale = first <= (evidence.last_trained if is_one_graph else evidence.step_ends[0])
        state = pile.blocks[0].carrier
        spans_training = any(first <= time < last for time in evidence.training_times)
        leads_on = is_stale and has_run_again and state != pile.path
        is_repeated = 2 * len(pile.sites) <= len(pile.blocks)
        if is_one_graph and is_repeated and (leads_on or (spans_training and growing_sites(pile))):
            reason = (
                "An autograd graph is carried from step to step by "
                f"{state.text(as_pattern=False)}, and has grown to {size}."
            )
            yield leak("carried graph", pile.size_bytes, reason, state.exact, pile.main_site)
            continue
        is_needless = not evidence.awaits_backward and pile.path.source != roots.CALL
        is_old = first <= evidence.step_ends[1]
        # One graph of many has always had its call made again. Those are collections.
        is_superseded = has_run_again and (is_stale or (is_needless and not is_repeated))
        if not pile.is_awaited and (is_old or is_superseded):
            reason = (
                f"The autograd graph of an earlier batch, of {size}, is still held by {pile.name}. "
                "No backward pass has freed it."
            )
            key = "retained graph" if evidence.awaits_backward else "unused graph"
            yield leak(key, pile.size_bytes, reason, pile.path.exact, pile.main_site)
