"""Joins the profile at an OOM with the ages of its blocks, and with what a search finds."""

from collections.abc import Iterable
from contextlib import suppress

from memwatch._holders.cycles import dead_cycle_of
from memwatch._holders.finding import UNKNOWN_PATH, Held
from memwatch._holders.tensors import GRAPH
from memwatch._postmortem.evidence import Pile, SiteUse
from memwatch._record import profile
from memwatch._record.trend import High, growth_by_allocation, growth_by_step
from memwatch._shim.library import Age, OomFacts

_CYCLES_TRIED = 3


def read_sites(facts: OomFacts, ages: Iterable[Age]) -> dict[int, SiteUse]:
    """By the shim's numbers, several of which may be one site."""
    now, ever, grown = profile.decode(facts.profile)
    uses = {site: SiteUse(site, number) for number, site in now.numbered.items()}
    for site in now.sites:
        uses[site._replace(size_bytes=0, count=0)].site = site
    for site in ever.sites:
        use = uses[site._replace(size_bytes=0, count=0)]
        use.ever_bytes, use.ever_count = site.size_bytes, site.count
    by_number = {number: uses[site] for number, site in now.numbered.items()}
    for age in ages:
        if own := by_number.get(age.site):
            own.age = _joined(own.age, age) if own.age else age
    for site, highs in grown.highs.items():
        uses[site].highs = highs
    step = now.step or 1
    if (asker := by_number.get(facts.site)) and asker.highs:
        wanted_bytes = asker.site.size_bytes + facts.tensor_bytes
        if wanted_bytes > asker.highs[-1].size_bytes:
            asker.highs.append(High(now.allocations + 1, step, wanted_bytes))
    for use in uses.values():
        use.by_step = growth_by_step(use.highs, step)
        use.by_allocation = growth_by_allocation(use.highs, now.allocations + 1)
    return by_number


def _joined(one: Age, other: Age) -> Age:
    return one._replace(
        first_birth=min(filter(None, (one.first_birth, other.first_birth)), default=0),
        largest_bytes=max(one.largest_bytes, other.largest_bytes),
        last_allocation=max(one.last_allocation, other.last_allocation),
    )


def pile_up(held: Iterable[Held], sites: dict[int, SiteUse]) -> list[Pile]:
    """The largest first."""
    piles: dict[object, Pile] = {}
    for block in held:
        path, is_graph, use = block.path, block.how == GRAPH, sites.get(block.site)
        # What no variable leads to is told apart by where it came from.
        key = (
            path.wording,
            path.pattern,
            block.how,
            block.role,
            path == UNKNOWN_PATH and not is_graph and use,
        )
        pile = piles.get(key) or piles.setdefault(key, Pile(path, is_graph))
        pile.blocks.append(block._replace(site=use.number) if use else block)
        if use:
            pile.sites[use] += block.size_bytes
            pile.births.append(block.birth)
            use.named_bytes += block.size_bytes * (path != UNKNOWN_PATH or is_graph)
    return sorted(piles.values(), key=lambda pile: -pile.size_bytes)


def find_cycles(piles: list[Pile], least_bytes: int) -> dict[Pile, str]:
    """One tensor is tried for each pile, since each try reads all of Python's objects."""
    lost = [pile for pile in piles if pile.path == UNKNOWN_PATH]
    found = {}
    if sum(pile.size_bytes for pile in lost) >= least_bytes:
        for pile in lost[:_CYCLES_TRIED]:
            oldest = min(pile.blocks, key=lambda block: block.birth)
            with suppress(Exception):
                if name := dead_cycle_of(oldest.owner_id):
                    found[pile] = name
    if found:  # the rest of a dead model, whose tensors come from many lines
        found |= {
            pile: next(iter(found.values())) for pile in lost[_CYCLES_TRIED:] if pile.blocks[0].role
        }
    return found
