"""Memory that the job no longer needs, but still holds: the causes whose verdict is `leak`."""

from collections.abc import Iterator

from memwatch._holders import roots
from memwatch._postmortem import growth, kept_graphs, weight_copies
from memwatch._postmortem.evidence import (
    Cause,
    Evidence,
)
from memwatch._postmortem.leaks import grouped, leak, origin
from memwatch._sizes import format_size


def leftovers(evidence: Evidence) -> Iterator[Cause]:
    """Those that say the most come first, since one tensor may fit several."""
    for rule in (
        _abandoned,
        _garbage,
        weight_copies.loaded_checkpoint,
        weight_copies.idle_copies,
        weight_copies.older_models,
        growth.collected,
        kept_graphs.earlier_graphs,
        growth.ever_larger,
        weight_copies.cached_casts,
        growth.piled_up_by_line,
        growth.rising_floor,
    ):
        yield from sorted(rule(evidence), key=lambda cause: -cause.size_bytes)


def _abandoned(evidence: Evidence) -> Iterator[Cause]:
    sources = roots.HANDLED, roots.STORED, roots.LAST, roots.OUTPUT
    piles = (pile for pile in evidence.piles if pile.path.source in sources)
    for pile, size_bytes, _ in grouped(piles, lambda pile: pile.path.source):
        reason = f"{format_size(size_bytes)}{origin(pile.main_site)} is held only by {pile.name}."
        if pile.path.source != roots.OUTPUT:
            reason += " A traceback keeps the variables of the calls that failed."
        yield leak(pile.path.source, size_bytes, reason, site=pile.main_site)


def _garbage(evidence: Evidence) -> Iterator[Cause]:
    for pile, size_bytes, _ in grouped(evidence.cycles, lambda _: None):
        reason = (
            f"{format_size(size_bytes)}{origin(pile.main_site)} is garbage in reference cycles, "
            "held "
            f"by {evidence.cycles[pile]}. Python's collector does not run for lack of GPU memory."
        )
        yield leak("cycle", size_bytes, reason, site=pile.main_site)
