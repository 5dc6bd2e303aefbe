"""Leaks that are a second copy of the weights."""

from collections import Counter
from collections.abc import Iterator

from memwatch._holders.tensors import GRADIENT, PARAMETER, STATE
from memwatch._postmortem.evidence import (
    Cause,
    Evidence,
    Pile,
    SiteUse,
    passes_through,
)
from memwatch._postmortem.leaks import MANY, grouped, leak, origin, plain_piles
from memwatch._sizes import format_size

_LOADERS = ("/torch/serialization.py", "/safetensors/")


def copies_of_weights(evidence: Evidence) -> Iterator[tuple[str, int, list[Pile]]]:
    """Variables that hold plain tensors with the shapes of most of the parameters."""
    shapes = evidence.parameter_shapes
    alike = (
        pile
        for pile in plain_piles(evidence)
        if not pile.is_graph and all(block.shape in shapes for block in pile.blocks[:1])
    )
    for pile, size_bytes, own in grouped(alike, lambda pile: (pile.path.wording, pile.path.root)):
        theirs = Counter(block.shape for each in own for block in each.blocks if block.shape)
        if 2 * (theirs & shapes).total() >= shapes.total() >= 2:
            yield pile.path.root_text(), size_bytes, own


def _is_loader(use: SiteUse) -> bool:
    return any(passes_through(use.site.stack, file) for file in _LOADERS)


def loaded_checkpoint(evidence: Evidence) -> Iterator[Cause]:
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
        yield leak("checkpoint", size_bytes, reason, piles[0].path.root, site)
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
        yield leak("loading", size_bytes + evidence.requested_bytes, reason, site=site)


def idle_copies(evidence: Evidence) -> Iterator[Cause]:
    """A write through .data leaves no mark, nor does a read, so the code must not name it."""
    for name, size_bytes, piles in copies_of_weights(evidence):
        births = [birth for pile in piles for birth in pile.births]
        is_untouched = all(block.version <= 1 for pile in piles for block in pile.blocks)
        is_old = is_untouched and births and max(births) <= evidence.step_ends[1]
        if is_old and not evidence.running_code.reads_anywhere(piles[0].path.root):
            reason = (
                f"{name} holds a second copy of the weights, of {format_size(size_bytes)}"
                f"{origin(piles[0].main_site)}, which the running code never uses."
            )
            yield leak("idle copy", size_bytes, reason, piles[0].path.root)


def older_models(evidence: Evidence) -> Iterator[Cause]:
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
    owners = {block.owner_id for _, block, _ in made[:count] if block.site in remade}
    if owners & evidence.running_parameters:
        return  # as in an ensemble
    older = Counter[Pile]()
    for _, block, pile in made[:count]:
        older[pile] += block.size_bytes * (block.site in remade)
    # So are the gradients and the optimizer state that were made before the new model was.
    extras = (b for b in evidence.blocks if b.role in (GRADIENT, STATE) and 0 < b.birth < start)
    size_bytes = older.total() + sum(block.size_bytes for block in extras)
    pile = older.most_common(1)[0][0]
    reason = (
        f"An older model{origin(pile.main_site)}, of {format_size(size_bytes)}, is still held by "
        f"{pile.path.root_text()}, though the same code has gone on to make another."
    )
    yield leak("older model", size_bytes, reason, pile.path.root)


def cached_casts(evidence: Evidence) -> Iterator[Cause]:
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
        yield leak("cached casts", size_bytes, reason)
