"""Whether a backward pass is coming, for what is being computed and for what a variable holds.

A model in eval mode has none coming. Otherwise, either sign is enough: backward passes have been
through the same lines before, or the code that is yet to run differentiates the value.
"""

import re
from collections.abc import Iterable

from memwatch._holders import roots
from memwatch._postmortem.dataflow import is_differentiated_on_exit, reaches_backward
from memwatch._postmortem.evidence import Evidence, SiteUse
from memwatch._postmortem.leaks import plain_piles
from memwatch._postmortem.stack import places_of
from memwatch._runtime import optimizers

_PILES_FOLLOWED = 12


def _were_differentiated(uses: Iterable[SiteUse], evidence: Evidence) -> bool:
    """A backward site has the stack of the forward that made its node."""
    backward = {use.site.stack for use in evidence.sites if use.site.phase == "backward"}
    return any(use.site.stack in backward for use in uses)


def is_backward_coming(evidence: Evidence, start: roots.Start, is_recorded: bool) -> bool:
    if evidence.is_evaluating:
        return False
    is_in_the_first_step = optimizers.any_exists() and not evidence.last_trained
    if is_recorded and is_in_the_first_step and evidence.running_code.can_end():
        return True
    askers = [evidence.asker] if evidence.asker and is_recorded else []
    return _were_differentiated(askers, evidence) or reaches_backward(places_of(start), None, False)


def mark_awaited_piles(evidence: Evidence, start: roots.Start) -> None:
    if evidence.is_evaluating:
        return
    ends_in_backward = evidence.awaits_backward and is_differentiated_on_exit()
    for number, pile in enumerate(plain_piles(evidence)):
        recorded = [use for use in pile.sites if use.site.kind == "activations"]
        is_new = min(pile.births, default=0) > evidence.last_trained
        names = re.findall(r"[^\W\d]\w*", re.sub(r"\[.*?\]", "", pile.path.exact))
        if pile.path.source == roots.CALL:
            pile.is_awaited = evidence.awaits_backward
        elif is_new and (ends_in_backward or _were_differentiated(recorded, evidence)):
            pile.is_awaited = True
        elif not (is_new or pile.is_graph or optimizers.any_exists()):
            continue  # with no steps to go by, whatever has outlived a backward pass is done with
        elif names and number < _PILES_FOLLOWED:
            pile.is_awaited = reaches_backward(
                places_of(start), names[-1], evidence.awaits_backward
            )
