"""Leaks that grow as the job goes on. memwatch/_record/trend.py says what growing is."""

import re
from bisect import bisect
from collections.abc import Iterator

from memwatch._holders import roots
from memwatch._holders.tensors import PARAMETER, STATE
from memwatch._postmortem.evidence import OTHER_TENSORS, Cause, Evidence, Pile, SiteUse
from memwatch._postmortem.leaks import MANY, grouped, leak, origin, plain_piles
from memwatch._record.profile import Frame
from memwatch._record.trend import find_growth, never_given_back
from memwatch._sizes import format_size
from memwatch._text import plural

_SEVERAL = 4


def floor_rises(evidence: Evidence) -> list[tuple[int, int]]:
    """Each growth of the device's floor that leads up to the OOM: its base, and its size."""
    rises = []
    for floors in evidence.floors:
        kept = never_given_back(floors)
        if growth := find_growth(range(len(kept)), kept, len(kept) - 1, least_time=6):
            rises.append((kept[-1] - growth.size_bytes, growth.size_bytes))
    return rises


def _floor_rose_with(pile: Pile, evidence: Evidence) -> bool:
    """For a job with no profile. One deep forward also makes the floor rise."""
    parts, margin = evidence.parts, pile.size_bytes // 8
    floor_if_full = parts.get(PARAMETER, 0) + parts.get(STATE, 0) + pile.size_bytes
    all_else = evidence.tensor_bytes - floor_if_full
    return evidence.leak is not None or any(
        base + margin <= floor_if_full or rise >= all_else + margin
        for base, rise in floor_rises(evidence)
        if rise >= margin
    )


def growing_sites(pile: Pile) -> list[SiteUse]:
    """Empty unless the sites that keep growing have most of the pile, and much of it is growth."""
    uses = [use for use in pile.sites if use.grown_bytes]
    has_most = 2 * sum(pile.sites[use] for use in uses) > pile.size_bytes
    has_grown = 8 * sum(use.grown_bytes for use in uses) >= pile.size_bytes
    return uses if has_most and has_grown else []


def _users_frames(use: SiteUse) -> tuple[Frame, ...]:
    return tuple(frame for frame in use.site.stack if not frame.is_library)


def _is_filled_in_one_go(uses: list[SiteUse], evidence: Evidence) -> bool:
    """As a cache of a fixed size is: a loop that ends, and that does nothing but fill caches."""
    ages = [use.age for use in uses if use.age]
    is_endless = evidence.asker in uses and not evidence.running_code.can_end()
    if is_endless or not ages or any(use.site.phase for use in uses):
        return False
    span: int = max(age.last_allocation for age in ages) - min(age.first_birth for age in ages)
    lines = {_users_frames(use) for use in evidence.sites if use.grown_bytes}
    filling = (use for use in evidence.sites if _users_frames(use) in lines and not use.site.phase)
    return span < sum(use.ever_count for use in filling)


def _is_a_leak(pile: Pile, evidence: Evidence) -> bool:
    """For a pile that a container holds, or that is the graph of a sum."""
    is_endless = not evidence.running_code.can_end()
    if not pile.births:
        return pile.count >= MANY and not pile.is_awaited and _floor_rose_with(pile, evidence)
    uses = growing_sites(pile)
    if not uses or any(use.is_replaced for use in uses):
        return False
    if any(use.by_step for use in uses):
        return True
    is_a_forwards_variable = (
        pile.path.source == roots.CALL
        and pile.path.root != "self"
        and all(use.site.module for use in pile.sites)
    )
    is_of_this_step = min(pile.births) > evidence.step_ends[0]
    return (
        (pile.count >= _SEVERAL or is_endless or not is_of_this_step)
        and not (is_of_this_step and (pile.is_awaited or is_a_forwards_variable))
        and not _is_filled_in_one_go(uses, evidence)
    )


def _outer_container(pile: Pile) -> str:
    """A dict of lists, as hooks fill for each layer, is one collection."""
    return re.sub(r"\['.*", "", pile.path.container)


def collected(evidence: Evidence) -> Iterator[Cause]:
    collections = (
        pile
        for pile in plain_piles(evidence)
        if pile.count >= 2 and (pile.path.is_collected or any(b.terms > 2 for b in pile.blocks))
    )
    leaks = (pile for pile in collections if _is_a_leak(pile, evidence))
    for pile, size_bytes, own in grouped(leaks, lambda p: (p.path.wording, _outer_container(p))):
        has_graphs = any(each.is_graph and 2 * each.size_bytes > size_bytes for each in own)
        count = sum(each.count for each in own if each.is_graph == pile.is_graph)
        things = plural(count, "autograd graph" if has_graphs else "tensor")
        holder, container = pile.path.text(as_pattern=True), pile.path.container
        if any(each.path.container != container for each in own):
            holder, container = f"{holder} and others like it", _outer_container(pile)
        reason = (
            f"Use kept rising. {things}{origin(pile.main_site)}, of {format_size(size_bytes)} in "
            f"all, are held by {holder}."
        )
        key = "collected graphs" if has_graphs else "collected"
        if ".<cache>" in pile.path.pattern:
            key = "result cache"
            reason += " That is a functools.lru_cache."
        yield leak(key, size_bytes, reason, container, pile.main_site)


def replaced_by_larger(evidence: Evidence) -> Iterator[tuple[Pile, int, bool]]:
    """Each with its bytes, and whether it is a model's cache for the sequence under way."""
    replaced = (
        pile
        for pile in plain_piles(evidence)
        if not pile.is_graph and pile.main_use and pile.main_use.is_enlarged
    )
    for pile, size_bytes, own in grouped(replaced, lambda p: (p.path.wording, p.path.root)):
        uses = {use for each in own for use in each.sites}
        others = (u for u in evidence.sites if u.site.kind == "activations" and u not in uses)
        if 2 * sum(use.grown_bytes for use in others) < sum(use.grown_bytes for use in uses):
            yield pile, size_bytes, _is_a_cache(own, evidence)
        # Otherwise it is the batch that grows, as when the data is sorted by length.


def _is_a_cache(piles: list[Pile], evidence: Evidence) -> bool:
    """A model enlarges it, within its call or between its layers, with no training in between."""
    uses = {use for pile in piles for use in pile.sites}
    numbers = {use.number for use in uses}
    births = sorted(block.birth for block in evidence.blocks if block.site in numbers)
    rises = [high.allocations for use in uses for high in use.highs[-2:]]
    # An earlier sequence may have been as long, and this one has then made no new high.
    has_begun_again = max(rises) < evidence.last_trained < births[0]
    if min(rises) <= evidence.last_trained and not has_begun_again:
        return False
    layers = (use.age for use in evidence.sites if use.site.phase == "forward" and use.site.module)
    # Outputs that are joined after each call have all of the model's work in one gap.
    gaps = {bisect(births, age.last_allocation) for age in layers if age} - {0, len(births)}
    return len(gaps) >= 2 or any(use.site.module for use in uses)


def ever_larger(evidence: Evidence) -> Iterator[Cause]:
    for pile, size_bytes, is_a_models_cache in replaced_by_larger(evidence):
        if is_a_models_cache:
            continue
        times = max(use.ever_count // max(1, use.site.count) for use in pile.sites)
        reason = (
            f"One tensor has been replaced by a larger one{origin(pile.main_site)} {times:,} "
            f"times. It now takes {format_size(size_bytes)}, and is held by {pile.name}."
        )
        if evidence.asker in pile.sites:  # the old one is alive while the new one is made
            size_bytes += evidence.requested_bytes
        yield leak("ever larger", size_bytes, reason, pile.path.exact, pile.main_site)


def repeated_sites(evidence: Evidence) -> list[SiteUse]:
    kinds = "activations", "other"
    return [use for use in evidence.sites if use.site.count >= MANY and use.site.kind in kinds]


def piled_up_by_line(evidence: Evidence) -> Iterator[Cause]:
    """For what only C++ holds, or what the search had no time for."""

    def is_piling_up(use: SiteUse) -> bool:
        if evidence.was_searched and 2 * use.named_bytes > use.site.size_bytes:
            return False
        if not use.age or use.is_replaced or 2 * use.grown_bytes < use.site.size_bytes:
            return False
        is_needed = evidence.awaits_backward and use.age.first_birth > evidence.last_trained
        return bool(use.by_step) or not (is_needed or _is_filled_in_one_go([use], evidence))

    piled = [*filter(is_piling_up, repeated_sites(evidence))]
    if not piled:
        return
    size_bytes = sum(use.site.size_bytes for use in piled)
    largest = max(piled, key=lambda use: use.site.size_bytes)
    named = [pile for pile in plain_piles(evidence) if largest in pile.sites]
    key, container = "piled up", ""
    if pile := max(named, key=lambda pile: pile.sites[largest], default=None):
        key, container = "collected graphs" if pile.is_graph else "collected", pile.path.container
        name = f"the autograd graph of {pile.name}" if pile.is_graph else pile.name
        holder = f"Some are held by {name}."
    elif evidence.was_searched:
        holder = "No variable leads to them, so C++ code holds them, such as a hook or a graph."
    else:
        holder = "The search for what holds them could not be finished."
    reason = (
        f"Use kept rising. {largest.site.line} has {largest.site.count:,} tensors alive, and such "
        f"lines hold {format_size(size_bytes)}. {holder}"
    )
    yield leak(key, size_bytes, reason, container, largest.site)


def rising_floor(evidence: Evidence) -> Iterator[Cause]:
    """For a job with no profile, whose lines cannot say more."""
    if evidence.leak and not evidence.sites:
        other_bytes = evidence.parts.get(OTHER_TENSORS, evidence.tensor_bytes)
        rate = format_size(int(60 * evidence.leak.rate))
        reason = f"The lowest use has been rising by {rate} a minute."
        yield leak("rising floor", min(evidence.leak.size_bytes, other_bytes), reason)
