"""Memory that the job no longer needs, but still holds: the causes whose verdict is `leak`."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import takewhile

from memwatch._holders import roots
from memwatch._holders.finding import UNKNOWN_PATH
from memwatch._holders.tensors import GRADIENT, PARAMETER, STATE
from memwatch._postmortem.evidence import (
    OTHER_TENSORS,
    Cause,
    Evidence,
    Pile,
    SiteUse,
    passes_through,
)
from memwatch._record.profile import Frame, Site
from memwatch._record.trend import LONG_SECONDS, steady_rise
from memwatch._sizes import format_size
from memwatch._text import plural

MANY = 8
_MAX_LAYERS = 500
_LOADERS = ("/torch/serialization.py", "/safetensors/")


def leftovers(evidence: Evidence) -> Iterator[Cause]:
    """Those that say the most come first, since one tensor may fit several."""
    for rule in (
        _abandoned,
        _garbage,
        _loaded_checkpoint,
        _idle_copies,
        _older_models,
        _collected,
        _earlier_graphs,
        _ever_larger,
        _cached_casts,
        _piled_up_by_line,
        _rising_floor,
    ):
        yield from sorted(rule(evidence), key=lambda cause: -cause.size_bytes)


def _leak(
    key: str, size_bytes: int, reason: str, holder: str = "", site: Site | None = None
) -> Cause:
    return Cause("leak", key, size_bytes, reason, holder, site)


def _grouped(
    piles: Iterable[Pile], key_of: Callable[[Pile], Hashable]
) -> Iterator[tuple[Pile, int, list[Pile]]]:
    """Each group's largest pile, its bytes, and all of its piles."""
    groups: dict[Hashable, list[Pile]] = {}
    for pile in piles:
        groups.setdefault(key_of(pile), []).append(pile)
    for own in groups.values():
        yield max(own, key=lambda pile: pile.size_bytes), sum(p.size_bytes for p in own), own


def _from(site: Site | None) -> str:
    return f" from {site.line}" if site else ""


def _plain(evidence: Evidence) -> Iterator[Pile]:
    """Those that a variable holds, and that are no part of a model or an optimizer."""
    return (p for p in evidence.piles if p.blocks[0].role is None and p.path != UNKNOWN_PATH)


def _abandoned(evidence: Evidence) -> Iterator[Cause]:
    sources = roots.HANDLED, roots.STORED, roots.LAST, roots.OUTPUT
    piles = (pile for pile in evidence.piles if pile.path.source in sources)
    for pile, size_bytes, _ in _grouped(piles, lambda pile: pile.path.source):
        reason = f"{format_size(size_bytes)}{_from(pile.main_site)} is held only by {pile.name}."
        if pile.path.source != roots.OUTPUT:
            reason += " A traceback keeps the variables of the calls that failed."
        yield _leak(pile.path.source, size_bytes, reason, site=pile.main_site)


def _garbage(evidence: Evidence) -> Iterator[Cause]:
    for pile, size_bytes, _ in _grouped(evidence.cycles, lambda _: None):
        reason = (
            f"{format_size(size_bytes)}{_from(pile.main_site)} is garbage in reference cycles, "
            "held "
            f"by {evidence.cycles[pile]}. Python's collector does not run for lack of GPU memory."
        )
        yield _leak("cycle", size_bytes, reason, site=pile.main_site)


def copies_of_weights(evidence: Evidence) -> Iterator[tuple[str, int, list[Pile]]]:
    """Variables that hold plain tensors with the shapes of most of the parameters."""
    shapes = evidence.parameter_shapes
    alike = (
        pile
        for pile in _plain(evidence)
        if not pile.is_graph and all(block.shape in shapes for block in pile.blocks[:1])
    )
    for pile, size_bytes, own in _grouped(alike, lambda pile: (pile.path.wording, pile.path.root)):
        theirs = Counter(block.shape for each in own for block in each.blocks if block.shape)
        if 2 * (theirs & shapes).total() >= shapes.total() >= 2:
            yield pile.path.root_text(), size_bytes, own


def _is_loader(use: SiteUse) -> bool:
    return any(passes_through(use.site.stack, file) for file in _LOADERS)


def _loaded_checkpoint(evidence: Evidence) -> Iterator[Cause]:
    loaded = [use for use in evidence.sites if use.site.kind == "other" and _is_loader(use)]
    if not loaded:
        return
    site = max(loaded, key=lambda use: use.site.size_bytes).site
    for name, _, piles in copies_of_weights(evidence):
        size_bytes = sum(n for pile in piles for use, n in pile.sites.items() if _is_loader(use))
        reason = (
            f"A second copy of the weights, of {format_size(size_bytes)}, was loaded onto the GPU "
            f"at {site.line}, and is still held by {name}."
        )
        yield _leak("checkpoint", size_bytes, reason, piles[0].path.root, site)
    size_bytes = sum(use.site.size_bytes for use in loaded)
    if (
        evidence.asker
        and _is_loader(evidence.asker)
        and 4 * evidence.kinds[PARAMETER] >= size_bytes
    ):
        reason = (
            f"A second copy of the weights is being loaded onto the GPU at {site.line}, beside the "
            "model."
        )
        yield _leak("loading", size_bytes + evidence.requested_bytes, reason, site=site)


def _idle_copies(evidence: Evidence) -> Iterator[Cause]:
    """A moving average is written to, or made anew, as the steps go by."""
    for name, size_bytes, piles in copies_of_weights(evidence):
        births = [birth for pile in piles for birth in pile.births]
        is_untouched = all(block.version <= 1 for pile in piles for block in pile.blocks)
        if is_untouched and births and max(births) <= evidence.step_ends[1]:
            reason = (
                f"{name} holds a second copy of the weights, of {format_size(size_bytes)}"
                f"{_from(piles[0].main_site)}, which nothing has written to since."
            )
            yield _leak("idle copy", size_bytes, reason, piles[0].path.root)


def _older_models(evidence: Evidence) -> Iterator[Cause]:
    """A site that made parameters is making more, or has, after some other work was done.

    Parts of one model are made with next to nothing in between, and a moving average's copy by
    another site.
    """
    made = sorted(
        (
            (block.birth, block, pile)
            for pile in evidence.piles
            for block in pile.blocks
            if block.role == PARAMETER and block.birth
        ),
        key=lambda each: each[0],
    )
    events = [(birth, block.site) for birth, block, _ in made]
    if evidence.asker and evidence.asker.site.kind == PARAMETER:
        events.append((evidence.now + 1, evidence.asker.number))
    firsts = {site: index for index, (_, site) in reversed(list(enumerate(events)))}
    pauses = (
        index
        for index in range(len(events) - 1, 0, -1)
        if events[index][0] - events[index - 1][0] > 2 * MANY and firsts[events[index][1]] < index
    )
    has_worked = any(use.site.phase for use in evidence.sites)
    if not has_worked or (count := next(pauses, 0)) == 0:
        return
    remade, start = {site for _, site in events[count:]}, events[count][0]
    older = Counter[Pile]()
    for _, block, pile in made[:count]:
        older[pile] += block.size_bytes * (block.site in remade)
    # So are the gradients and the optimizer state that were made before the new model was.
    extras = (b for b in evidence.blocks if b.role in (GRADIENT, STATE) and 0 < b.birth < start)
    size_bytes = older.total() + sum(block.size_bytes for block in extras)
    pile = older.most_common(1)[0][0]
    reason = (
        f"An older model{_from(pile.main_site)}, of {format_size(size_bytes)}, is still held by "
        f"{pile.path.root_text()}, though the same code has gone on to make another."
    )
    yield _leak("older model", size_bytes, reason, pile.path.root)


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


def _collected(evidence: Evidence) -> Iterator[Cause]:
    def keeps_growing(pile: Pile) -> bool:
        if not pile.births:
            return _floor_rose_with(pile, evidence)
        first, last = min(pile.births), max(pile.births)
        is_of_this_step = first > evidence.step_ends[0]
        return (
            2 * len(pile.sites) <= len(pile.blocks)  # or it has one from each layer of one pass
            and not (pile.is_graph and is_of_this_step and evidence.awaits_backward)
            and not (
                pile.path.source == roots.CALL and is_of_this_step and evidence.awaits_backward
            )
            and not _is_being_built(pile.main_site)
            and _is_growing(evidence, first, last, pile.count, evidence.asker in pile.sites)
        )

    growing = (
        pile
        for pile in _plain(evidence)
        if pile.count >= MANY
        and (pile.path.is_collected or any(block.terms >= MANY for block in pile.blocks))
        and keeps_growing(pile)
    )
    for pile, size_bytes, own in _grouped(growing, lambda p: (p.path.wording, p.path.container)):
        has_graphs = any(each.is_graph and 2 * each.size_bytes > size_bytes for each in own)
        things = plural(pile.count, "autograd graph" if has_graphs else "tensor")
        reason = (
            f"Use kept rising. {things}{_from(pile.main_site)}, of {format_size(size_bytes)} in "
            f"all, are held by {pile.path.text(as_pattern=True)}."
        )
        if is_cache := ".<cache>" in pile.path.pattern:
            reason += " That is a functools.lru_cache."
        key = "result cache" if is_cache else "collected graphs" if has_graphs else "collected"
        yield _leak(key, size_bytes, reason, pile.path.container, pile.main_site)


def _is_asked_again(evidence: Evidence, pile: Pile) -> bool:
    """Whether the call of a model that made it is running again."""

    def caller_of(site: Site) -> list[Frame]:
        return [*takewhile(lambda frame: "_call_impl" not in frame.function, site.stack)]

    if not (asker := evidence.asker) or not asker.ever_count or asker.site.phase != "forward":
        return False
    caller = caller_of(asker.site)
    is_the_same_call = any(use.site.module and caller_of(use.site) == caller for use in pile.sites)
    return asker in pile.sites or (is_the_same_call and pile.path.source != roots.CALL)


def _earlier_graphs(evidence: Evidence) -> Iterator[Cause]:
    last_end, end_before = evidence.step_ends
    # With no optimizer, a gradient's birth still marks a backward pass.
    backward = [block.birth for block in evidence.blocks if block.role == GRADIENT]
    for pile in (pile for pile in _plain(evidence) if pile.is_graph and pile.births):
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
            yield _leak("carried graph", pile.size_bytes, reason, state.exact, pile.main_site)
        elif (
            first <= end_before
            or (is_stale and is_run_again)
            or (is_asked_again and not evidence.awaits_backward and pile.path.source != roots.CALL)
        ):
            reason = (
                f"The autograd graph of an earlier batch, of {size}, is still held by {pile.name}. "
                "No backward pass has freed it."
            )
            key = "retained graph" if evidence.awaits_backward else "unused graph"
            yield _leak(key, pile.size_bytes, reason, pile.path.exact, pile.main_site)


def replaced_by_larger(evidence: Evidence) -> Iterator[tuple[Pile, int, bool]]:
    """Each with its bytes, and whether it may be a model's cache for the sequence under way."""

    def has_grown(use: SiteUse) -> bool:
        # In steady growth the last is twice the mean. Far more than that is an outlier.
        usual, count = use.usual_bytes, use.site.count
        is_often_replaced = use.ever_count >= 4 * count > 0
        return bool(usual and is_often_replaced and 1.3 <= use.site.size_bytes / count / usual < 3)

    grown = (
        pile
        for pile in _plain(evidence)
        if not pile.is_graph and pile.sites and has_grown(pile.sites.most_common(1)[0][0])
    )
    highest_rise = max((rise for _, rise in rises(evidence)), default=0)
    for pile, size_bytes, _ in _grouped(grown, lambda pile: (pile.path.wording, pile.path.root)):
        if evidence.asker in pile.sites or 3 * highest_rise >= size_bytes:
            is_in_a_model = bool(pile.main_site and pile.main_site.module)
            yield pile, size_bytes, is_in_a_model and not evidence.step_ends[0]


def _ever_larger(evidence: Evidence) -> Iterator[Cause]:
    for pile, size_bytes, is_a_models_cache in replaced_by_larger(evidence):
        if not is_a_models_cache:
            times = max(use.ever_count // max(1, use.site.count) for use in pile.sites)
            reason = (
                f"One tensor has been replaced by a larger one{_from(pile.main_site)} {times:,} "
                f"times. It now takes {format_size(size_bytes)}, and is held by {pile.name}."
            )
            # The old one is alive while the new one is made.
            twice = evidence.requested_bytes * (evidence.asker in pile.sites)
            yield _leak("ever larger", size_bytes + twice, reason, pile.path.exact, pile.main_site)


def _cached_casts(evidence: Evidence) -> Iterator[Cause]:
    """Half a parameter's size, made in a forward, and held by no variable and no graph."""
    halves = {
        -(-block.size_bytes // 1024) * 512
        for block in evidence.blocks
        if block.role == PARAMETER and block.dtype == "float32"
    }
    casts = [
        use
        for use in evidence.sites
        if use.site.phase == "forward"
        and use.age
        and use.named_bytes < use.age.largest_bytes
        # The cache may hand out a block that is up to 1 MiB too large.
        and any(0 <= use.age.largest_bytes - half <= min(half // 4, 1 << 20) for half in halves)
    ]
    if evidence.was_searched and sum(use.site.count for use in casts) >= MANY / 2:
        size_bytes = sum(use.site.size_bytes - use.named_bytes for use in casts)
        reason = (
            f"A second copy of the weights, of {format_size(size_bytes)} in 16 bits, is held by no "
            "variable or graph. That is what autocast's cache of casts keeps until its block ends."
        )
        yield _leak("cached casts", size_bytes, reason)


def repeated_sites(evidence: Evidence) -> list[SiteUse]:
    kinds = "activations", "other"
    return [use for use in evidence.sites if use.site.count >= MANY and use.site.kind in kinds]


def _piled_up_by_line(evidence: Evidence) -> Iterator[Cause]:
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
    named = [pile for pile in _plain(evidence) if largest in pile.sites]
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
    yield _leak(key, size_bytes, reason, pile.path.container if pile else "", largest.site)


def _rising_floor(evidence: Evidence) -> Iterator[Cause]:
    if evidence.leak_rate and evidence.history_seconds >= LONG_SECONDS:
        grown_bytes = evidence.leak_rate * evidence.history_seconds
        size_bytes = min(grown_bytes, evidence.parts.get(OTHER_TENSORS, evidence.tensor_bytes))
        reason = (
            f"The lowest use has been rising by {format_size(60 * evidence.leak_rate)} a minute."
        )
        yield _leak("rising floor", size_bytes, reason)
