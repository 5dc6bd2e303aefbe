"""Gives compiled code's blocks their laws from one recording, since each shape costs a compilation.

A compiler makes other blocks than eager mode does, and at other lines, but from the same tensors.
So a block takes the law of the eager blocks that have its size, in one type or another.
"""

from collections.abc import Iterable, Sequence
from math import isclose

from memwatch._plan.laws import Law
from memwatch._plan.messages import Shape

_TYPE_RATIOS = [2.0**power for power in range(-3, 4)]  # between the sizes of two types' elements
_PADDING = 0.01  # a compiler may round a tensor's sides up
_MOST_UNTOLD = 0.005  # of a step's bytes


class Lenders:
    """Eager mode's checked laws, as they stand at one shape."""

    def __init__(self, laws: Sequence[Law], shape: Shape, wanted: Iterable[Shape]) -> None:
        """`wanted` has the shapes for which a law will be used."""
        self._shape, self._wanted = shape, [*wanted]
        self._laws = [law for law in laws if law.known_bytes is None and law.size_at(shape)]
        self._kinds = {law.times(ratio) for law in {*self._laws} for ratio in _TYPE_RATIOS}
        self._found: dict[int, Law | None] = {}

    def law_for(self, size_bytes: int) -> Law | None:
        """None unless some have that size, and all of those grow alike."""
        if size_bytes not in self._found:
            laws = self._having(size_bytes, 0) or self._having(size_bytes, _PADDING)
            agree = laws and all(self._grow_alike(laws[0], law) for law in laws[1:])
            self._found[size_bytes] = laws[0] if agree else None
        return self._found[size_bytes]

    def tell_blocks_apart(self) -> bool:
        """False at a shape where, say, an activation is just as large as a weight."""
        sizes = [law.size_at(self._shape) for law in self._laws]
        untold_bytes = sum(size for size in sizes if self.law_for(size) is None)
        return untold_bytes <= _MOST_UNTOLD * sum(sizes)

    def _having(self, size_bytes: int, tolerance: float) -> list[Law]:
        pairs = ((law, law.size_at(self._shape)) for law in self._kinds)
        near = (pair for pair in pairs if isclose(pair[1], size_bytes, rel_tol=tolerance))
        return sorted(law.times(size_bytes / own_bytes) for law, own_bytes in near if own_bytes)

    def _grow_alike(self, law: Law, other: Law) -> bool:
        return all(
            isclose(law.size_at(shape), other.size_at(shape), rel_tol=_PADDING)
            for shape in self._wanted
        )
