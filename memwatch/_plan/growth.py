"""Which lines grow with the batch and the length, and which with the data."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from memwatch._plan.laws import Law
from memwatch._plan.messages import Event, Recording, Shape

_ROWS = 6


class Growth(NamedTuple):
    size_bytes: int
    batch_power: int
    length_power: int
    line: str
    module: str  # with * for the number of a repeated block


def growing_lines(recording: Recording, laws: Sequence[Law], shape: Shape) -> list[Growth]:
    """At the moment when most is held of what grows. A line that grows with a square is never left
    out, since at a greater length it may be the largest.
    """
    sizes = [law.size_at(shape) if law.grows and not law.is_workspace else 0 for law in laws]
    level = highest = end = 0
    for place, (event, block) in enumerate(recording.events):
        if event in (Event.ALLOCATE, Event.FREE):
            level += sizes[block] if event is Event.ALLOCATE else -sizes[block]
        if level > highest:
            highest, end = level, place + 1
    live = {block for event, block in recording.events[:end] if event is Event.ALLOCATE}
    live -= {block for event, block in recording.events[:end] if event is Event.FREE}

    sums: Counter[tuple[int, int, str, str]] = Counter()
    modules = defaultdict(set)
    for block in live:
        law, site = laws[block], recording.sites[block]
        key = law.batch_power, law.length_power, site.line, re.sub(r"\b\d+\b", "*", site.module)
        sums[key] += sizes[block]
        modules[key].add(site.module)
    rows = [
        Growth(size, *key[:3], key[3] if len(modules[key]) > 1 else min(modules[key]))
        for key, size in sums.most_common()
        if size
    ]
    squares = [row for row in rows[_ROWS:] if 2 in (row.batch_power, row.length_power)]
    return rows[:_ROWS] + squares[: _ROWS // 2]


def differing_lines(one: Recording, other: Recording) -> Counter[str]:
    """For two steps of one shape, each line's bytes in the blocks that only one step allocated."""
    blocks = [
        Counter(
            (site.line, size) for site, size in zip(r.sites, r.sizes, strict=True) if site.phase
        )
        for r in (one, other)
    ]
    lines: Counter[str] = Counter()
    for (line, size), count in ((blocks[0] - blocks[1]) + (blocks[1] - blocks[0])).items():
        lines[line] += size * count // 2
    return lines


def unresized_share(small: Recording, large: Recording, own_batch: int) -> float:
    """Of the modules' inputs at the job's own batch, those rows that it had in both steps.

    They are inputs by themselves, or are joined to the batch's rows. Learned ones, such as
    prototypes, follow no setting.
    """
    is_joined = any(shape[:1] == (own_batch + small.shape.batch,) for shape in small.inputs)
    is_given = any(shape[:1] == (own_batch,) for shape in small.given_shapes & large.given_shapes)
    unresized = total = 0.0
    for shape, count in large.inputs.items():
        kept = 0.0
        if is_joined and shape[:1] == (own_batch + large.shape.batch,):
            kept = count * own_batch / shape[0]
            unresized += kept
        elif shape in small.inputs:
            kept = count
            if is_given and shape[:1] == (own_batch,):
                unresized += kept
        total += kept + (count - kept) * own_batch / large.shape.batch
    return unresized / max(1, total)
