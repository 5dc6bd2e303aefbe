"""Leaks that grow as the job goes on."""

from collections.abc import Iterator
from itertools import pairwise

from memwatch._holders import roots
from memwatch._holders.tensors import PARAMETER, STATE
from memwatch._postmortem.evidence import (
    OTHER_TENSORS,
    Cause,
    Evidence,
    Pile,
    SiteUse,
    passes_through,
)
from memwatch._postmortem.leaks import MANY, grouped, leak, origin, plain_piles
from memwatch._record.profile import Site
from memwatch._record.trend import LONG_SECONDS, steady_rise
from memwatch._sizes import format_size
from memwatch._text import plural

_MAX_LAYERS = 500


def _is_growing(evidence: Evidence, first: int, last: int, count: int, is_asking: bool) -> bool:
    """Whether the next one is not overdue, unlike in a cache that filled long ago."""
    span, since = last - first, evidence.now - last
    if span <= 2 * count < 2 * _MAX_LAYERS:  # made in one go, perhaps one for each layer
        return is_asking
    has_outlived_steps = first <= evidence.step_ends[1]
    return since <= max(3 * span // count, span // (2 if has_outlived_steps else 50))


def rises(evidence: Evidence) -> list[tuple[int, int]]:
    """Each steady rise that leads up to the OOM: where it started, and how far it went."""
    windows = (floors[-length:] for floors in evidence.floors for length in (64, 32, 16, 8))
    return [(min(window), rise) for window in windows if (rise := steady_rise(window))]


def _floor_rose_with(pile: Pile, evidence: Evidence) -> bool:
    """For a job with no profile. One deep forward also makes the floor rise."""
    parts, margin = evidence.parts, pile.size_bytes // 8
    floor_if_full = parts.get(PARAMETER, 0) + parts.get(STATE, 0) + pile.size_bytes
    all_else = evidence.tensor_bytes - floor_if_full
    return bool(evidence.leak_rate) or any(
        start + margin <= floor_if_full or rise >= all_else + margin
        for start, rise in rises(evidence)
        if rise >= margin
    )


def _is_being_built(site: Site | None) -> bool:
    """As a cache of a fixed size is, by a constructor."""
    return site is not None and not site.phase and passes_through(site.stack[-2:], "", "__init__")


def _is_bounded(pile: Pile, evidence: Evidence) -> bool:
    """As a full replay buffer is: its line has run for far longer than its oldest has lived."""
    use = pile.main_use
    is_turned_over = use is not None and use.ever_count >= 2 * use.site.count
    has_risen = any(8 * rise >= pile.size_bytes for _, rise in rises(evidence))
    return is_turned_over and 2 * min(pile.births) > evidence.now and not has_risen


def _gains_one_now_and_then(pile: Pile, evidence: Evidence) -> bool:
    """Such as one for each epoch."""
    last_end, end_before = evidence.step_ends
    gaps = [later - earlier for earlier, later in pairwise(sorted(pile.births))]
    return len(gaps) >= 3 and end_before > 0 and min(gaps) >= last_end - end_before


def collected(evidence: Evidence) -> Iterator[Cause]:
    has_run_backward = any(use.site.phase == "backward" for use in evidence.sites)

    def keeps_growing(pile: Pile) -> bool:
        if not pile.births:
            return _floor_rose_with(pile, evidence)
        first, last = min(pile.births), max(pile.births)
        is_of_this_step = first > evidence.step_ends[0]
        spans_steps = first <= evidence.step_ends[1] < last
        is_a_forwards = pile.path.source == roots.CALL and all(u.site.module for u in pile.sites)
        is_saved = not has_run_backward and all(u.site.kind == "activations" for u in pile.sites)
        is_needed = evidence.awaits_backward and (
            pile.is_graph or pile.path.source == roots.CALL or is_saved
        )
        is_local = is_a_forwards and pile.path.root != "self"
        return (
            2 * len(pile.sites) <= len(pile.blocks)  # or it has one from each layer of one pass
            and not (is_of_this_step and (is_needed or is_local))
            and (spans_steps or not _is_being_built(pile.main_site))
            and not _is_bounded(pile, evidence)
            and _is_growing(evidence, first, last, pile.count, evidence.asker in pile.sites)
        )

    growing = (
        pile
        for pile in plain_piles(evidence)
        if (pile.count >= MANY or _gains_one_now_and_then(pile, evidence))
        and (pile.path.is_collected or any(block.terms >= MANY for block in pile.blocks))
        and keeps_growing(pile)
    )
    for pile, size_bytes, own in grouped(growing, lambda p: (p.path.wording, p.path.container)):
        has_graphs = any(each.is_graph and 2 * each.size_bytes > size_bytes for each in own)
        things = plural(pile.count, "autograd graph" if has_graphs else "tensor")
        reason = (
            f"Use kept rising. {things}{origin(pile.main_site)}, of {format_size(size_bytes)} in "
            f"all, are held by {pile.path.text(as_pattern=True)}."
        )
        if is_cache := ".<cache>" in pile.path.pattern:
            reason += " That is a functools.lru_cache."
        key = "result cache" if is_cache else "collected graphs" if has_graphs else "collected"
        yield leak(key, size_bytes, reason, pile.path.container, pile.main_site)


def replaced_by_larger(evidence: Evidence) -> Iterator[tuple[Pile, int, bool]]:
    """Each with its bytes, and whether it may be a model's cache for the sequence under way."""

    def has_grown(use: SiteUse) -> bool:
        # In steady growth the last is twice the mean. Far more than that is an outlier.
        usual, count = use.usual_bytes, use.site.count
        is_often_replaced = use.ever_count >= 4 * count > 0
        return bool(usual and is_often_replaced and 1.3 <= use.site.size_bytes / count / usual < 3)

    grown = (
        pile
        for pile in plain_piles(evidence)
        if not pile.is_graph and pile.main_use and has_grown(pile.main_use)
    )
    highest_rise = max((rise for _, rise in rises(evidence)), default=0)
    for pile, size_bytes, _ in grouped(grown, lambda pile: (pile.path.wording, pile.path.root)):
        if evidence.asker in pile.sites or 3 * highest_rise >= size_bytes:
            is_in_a_model = bool(pile.main_site and pile.main_site.module)
            yield pile, size_bytes, is_in_a_model and not evidence.step_ends[0]


def ever_larger(evidence: Evidence) -> Iterator[Cause]:
    for pile, size_bytes, is_a_models_cache in replaced_by_larger(evidence):
        if not is_a_models_cache:
            times = max(use.ever_count // max(1, use.site.count) for use in pile.sites)
            reason = (
                f"One tensor has been replaced by a larger one{origin(pile.main_site)} {times:,} "
                f"times. It now takes {format_size(size_bytes)}, and is held by {pile.name}."
            )
            # The old one is alive while the new one is made.
            twice = evidence.requested_bytes * (evidence.asker in pile.sites)
            yield leak("ever larger", size_bytes + twice, reason, pile.path.exact, pile.main_site)


def repeated_sites(evidence: Evidence) -> list[SiteUse]:
    kinds = "activations", "other"
    return [use for use in evidence.sites if use.site.count >= MANY and use.site.kind in kinds]


def piled_up_by_line(evidence: Evidence) -> Iterator[Cause]:
    """For what only C++ holds, or what the search had no time for."""
    piled = []
    for use in repeated_sites(evidence):
        if not (age := use.age) or (evidence.was_searched and 2 * use.named_bytes > age.size_bytes):
            continue
        has_outlived_steps = 2 * age.earlier_bytes > age.size_bytes
        is_between_work = age.last_birth - age.first_birth > 2 * use.site.count or use.site.module
        is_candidate = has_outlived_steps or (not evidence.awaits_backward and is_between_work)
        births = age.first_birth, age.last_birth
        is_asking = use is evidence.asker
        if (
            is_candidate
            and use.site.count >= 2 * MANY
            and _is_growing(evidence, *births, use.site.count, is_asking)
        ):
            piled.append(use)
    if not piled:
        return
    size_bytes = sum(use.site.size_bytes for use in piled)
    largest = max(piled, key=lambda use: use.site.size_bytes)
    named = [pile for pile in plain_piles(evidence) if largest in pile.sites]
    if pile := max(named, key=lambda pile: pile.sites[largest], default=None):
        holder = f"Some are held by {'the autograd graph of ' * pile.is_graph}{pile.name}."
    elif evidence.was_searched:
        holder = "No variable leads to them, so C++ code holds them, such as a hook or a graph."
    else:
        holder = "The search for what holds them could not be finished."
    reason = (
        f"Use kept rising. {largest.site.line} has {largest.site.count:,} tensors alive, and such "
        f"lines hold {format_size(size_bytes)}. {holder}"
    )
    is_graph = pile.is_graph if pile else largest.site.kind == "activations"
    key = "collected graphs" if pile and is_graph else "collected" if pile else "piled up"
    yield leak(key, size_bytes, reason, pile.path.container if pile else "", largest.site)


def rising_floor(evidence: Evidence) -> Iterator[Cause]:
    if evidence.leak_rate and evidence.history_seconds >= LONG_SECONDS:
        grown_bytes = evidence.leak_rate * evidence.history_seconds
        size_bytes = min(grown_bytes, evidence.parts.get(OTHER_TENSORS, evidence.tensor_bytes))
        reason = (
            f"The lowest use has been rising by {format_size(60 * evidence.leak_rate)} a minute."
        )
        yield leak("rising floor", size_bytes, reason)
