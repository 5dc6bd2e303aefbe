"""A job's first steps, as a list of allocations and frees that can be replayed at any shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from memwatch._plan import cache
from memwatch._plan.laws import Law
from memwatch._plan.messages import Event, Gpu, Shape, Update

# The first step makes the optimizer's state, and the cache has settled by the third.
_STEPS = 3
# The model of the cache is exact for one history, but near the limit a small difference decides. So
# a job must fit in each of these shares of its room, each time with other addresses.
_TRIED_SHARES = (0.98, 1, 0.99, 1, 0.985, 0.995)
# Expandable segments leave only parts of pages unusable.
_EXPANDABLE_SHARE, _EXPANDABLE_BYTES = 1.03, 64 << 20
_MAX_BATCH = 1 << 30


@dataclass(frozen=True)
class Step:
    """A recording, with a law in place of each size."""

    laws: list[Law]
    events: list[tuple[Event, int]]
    residents: list[int]
    updates: list[Update]
    setup_peak_bytes: int = 0
    # The sizes that only the first step allocates, and keeps, by the block that they follow.
    lasting: dict[int, list[int]] = field(default_factory=dict)


class Script:
    def __init__(self, step: Step, gpu: Gpu | None, shorter: Sequence[float] = ()) -> None:
        """`shorter` has the lengths of steps that come first, as shares of the longest."""
        self._gpu, self._setup_peak_bytes = gpu, step.setup_peak_bytes
        self._distinct: dict[tuple[Law, float], int] = {(Law(0), 1): 0}
        self._law_numbers = [0]  # of each block, from 1
        self._order = [*self._add(map(Law, step.residents))]
        earlier: Sequence[int] = ()
        for number, share in enumerate([*shorter, *[1.0] * (_STEPS - bool(shorter))]):
            earlier = self._add_step(step, share, earlier, is_first=number == 0)

    def _add(self, laws: Iterable[Law], share: float = 1) -> range:
        first, distinct = len(self._law_numbers), self._distinct
        self._law_numbers += [distinct.setdefault((law, share), len(distinct)) for law in laws]
        return range(first, len(self._law_numbers))

    def _add_step(self, step: Step, share: float, earlier: Sequence[int], is_first: bool) -> range:
        blocks, has_state = self._add(step.laws, share), set()
        for event, number in step.events:
            if event is Event.ALLOCATE:
                self._order.append(blocks[number])
                if is_first and number in step.lasting:
                    self._order += self._add(map(Law, step.lasting[number]))
            elif event is Event.FREE:
                self._order.append(-blocks[number])
            elif event is Event.FREE_EARLIER and earlier:
                self._order.append(-earlier[number])
            elif event is Event.UPDATE and number < len(step.updates):
                update = step.updates[number]
                own = self._add(map(Law, update.sizes))
                events = update.first if is_first and number not in has_state else update.later
                self._order += [own[each - 1] if each > 0 else -own[-each - 1] for each in events]
                has_state.add(number)
        return blocks

    def _sizes(self, shape: Shape, size_of: Callable[[Law, Shape], int] = Law.size_at) -> list[int]:
        distinct = [
            size_of(law, Shape(shape.batch, shape.length and round(shape.length * share)))
            for law, share in self._distinct
        ]
        return [*map(distinct.__getitem__, self._law_numbers)]

    def _highest_level(self, sizes: list[int]) -> int:
        signed = sizes + [-size for size in reversed(sizes[1:])]  # a free indexes it from the end
        return max(accumulate(map(signed.__getitem__, self._order)), default=0)

    def requested_peak(self, shape: Shape) -> int:
        """Without the cache's rounding, which makes it quick."""
        return self._highest_level(self._sizes(shape))

    def peak(self, shape: Shape) -> int:
        """What torch would report as its peak of allocated bytes."""
        if self._gpu is None or self._gpu.is_expandable:
            peak_bytes = self.requested_peak(shape)
        else:
            peak_bytes = cache.replay(self._order, self._sizes(shape)) or 0
        return max(peak_bytes, self._setup_peak_bytes)

    def doubt(self, shape: Shape) -> float:
        """The share of the peak that rests on guesses at how blocks grow, workspaces aside."""

        def if_fixed(law: Law, shape: Shape) -> int:
            return (law.known_bytes or 0) if law.is_in_doubt else law.size_at(shape)

        guessed = self.requested_peak(shape)
        return abs(guessed - self._highest_level(self._sizes(shape, if_fixed))) / max(1, guessed)

    def fits(self, shape: Shape, room_bytes: int) -> bool:
        sizes = self._sizes(shape)
        level = self._highest_level(sizes)
        if max(level, self._setup_peak_bytes) > room_bytes:
            return False
        if self._gpu is None:
            return True
        if room_bytes == self._gpu.fraction_bytes and not self._gpu.fraction_counts_gaps:
            if level > min(_TRIED_SHARES) * room_bytes:
                return False
            room_bytes = self._gpu.total_bytes - self._gpu.outside_bytes
        if self._gpu.is_expandable:
            return level * _EXPANDABLE_SHARE + _EXPANDABLE_BYTES <= room_bytes
        return all(
            cache.replay(self._order, sizes, int(share * room_bytes), seed=seed) is not None
            for seed, share in enumerate(_TRIED_SHARES[: 1 if level < room_bytes // 2 else None])
        )

    def largest_batch(self, length: int | None, room_bytes: int) -> int | None:
        """0 if none fits, and None if nothing grows with the batch.

        Gaps can fail one batch and not a larger one, so this goes down from the most that could
        fit, until a batch and the one below it both do.
        """

        def could_fit(batch: int) -> bool:
            return self.requested_peak(Shape(batch, length)) <= room_bytes

        if self._setup_peak_bytes > room_bytes:
            return 0
        if could_fit(_MAX_BATCH):
            return None
        batch, too_large = 0, _MAX_BATCH
        while too_large - batch > 1:
            middle = min((batch + too_large) // 2, 16 * batch + 16)
            batch, too_large = (middle, too_large) if could_fit(middle) else (batch, middle)
        fitted = 0
        while batch > 0:
            if not self.fits(Shape(batch, length), room_bytes):
                fitted = 0
            elif fitted or batch < 16:
                return fitted or batch
            else:
                fitted = batch
            batch -= max(1, batch // 50)
        return 0
