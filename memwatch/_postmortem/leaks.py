"""What the rules for leaks share."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from memwatch._holders.finding import UNKNOWN_PATH
from memwatch._postmortem.evidence import (
    Cause,
    Evidence,
    Pile,
)
from memwatch._record.profile import Site

MANY = 8


def leak(
    key: str, size_bytes: int, reason: str, holder: str = "", site: Site | None = None
) -> Cause:
    return Cause("leak", key, size_bytes, reason, holder, site)


def grouped(
    piles: Iterable[Pile], key_of: Callable[[Pile], Hashable]
) -> Iterator[tuple[Pile, int, list[Pile]]]:
    """Each group's largest pile, its bytes, and all of its piles."""
    groups: dict[Hashable, list[Pile]] = {}
    for pile in piles:
        groups.setdefault(key_of(pile), []).append(pile)
    for own in groups.values():
        yield max(own, key=lambda pile: pile.size_bytes), sum(p.size_bytes for p in own), own


def origin(site: Site | None) -> str:
    return f" from {site.line}" if site else ""


def plain_piles(evidence: Evidence) -> Iterator[Pile]:
    """Those that a variable holds, and that are no part of a model or an optimizer."""
    return (p for p in evidence.piles if p.blocks[0].role is None and p.path != UNKNOWN_PATH)
