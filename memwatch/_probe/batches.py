"""Makes batches of any size from a job's own, whatever holds their tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from memwatch._plan.messages import CannotPlanError, Shape
from memwatch._probe.axes import Axes, Outline, find_axes

_MAX_DEPTH = 4  # of the containers in an attribute


def map_leaves(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """A copy of a nest of containers. torch's pytrees do not know a tokenizer's output."""

    def inner(item: Any) -> Any:
        return change(item) if is_leaf(item) else map_leaves(item, change, is_leaf)

    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = inner(item)
        return mapping
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))([*map(inner, value)])
    names = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    names += [n for n, item in getattr(value, "__dict__", {}).items() if _has_tensor(item)]
    if not names or isinstance(value, type):
        return value
    holder = copy.copy(value)
    for name in dict.fromkeys(names):
        object.__setattr__(holder, name, inner(getattr(value, name)))
    return holder


def _has_tensor(value: Any, depth: int = _MAX_DEPTH) -> bool:
    """Other objects are not followed, since one may be the whole data set."""
    if isinstance(value, Mapping):
        value = [*value.values()]
    if depth and isinstance(value, (list, tuple)):
        return any(_has_tensor(item, depth - 1) for item in value)
    return torch.is_tensor(value)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_leaves(batch, note, torch.is_tensor)
    return found


class Samples:
    """A few of a job's batches. The first is the largest, and stands for them all."""

    def __init__(self, batches: Iterable[Any], sizes: Sequence[int], wants_length: bool) -> None:
        """`sizes` has each batch's count of samples, once that batch has been read, or is empty.

        `wants_length` finds a length in floats too.
        """
        self._batches: list[Any] = []
        outlines, fullest, heaviest = self._read(batches, sizes)
        self._is_bucketed = _are_buckets(outlines)
        largest, own = heaviest if self._is_bucketed else fullest
        self.count, counted = len(outlines), own.size
        tensors = tensors_in(largest)
        if not any(tensor.dim() for tensor in tensors):
            kind = type(largest).__name__
            raise CannotPlanError(
                f"The job's batch, a {kind}, has no tensor that could be resized."
            )
        self.size = self._find_size(largest, counted)
        if not self.size:
            raise CannotPlanError("The job's batch is empty, so it cannot be resized.")
        self.joins_samples = self.size == 1 and counted not in (None, 1)
        outlines = [o for o in outlines if [*map(len, o.shapes)] == [t.dim() for t in tensors]]
        alike = [each for each in outlines if each.rows == own.rows or not self._is_bucketed]
        if self.size != counted:
            outlines = [each._replace(size=None) for each in outlines]
        self._axes = find_axes(tensors, self.size, outlines, wants_length)
        lengths = [
            [each.shapes[number][axes.lengths[0]] for each in alike] if axes.lengths else []
            for number, axes in enumerate(self._axes)
        ]
        # Each tensor's longest, since an encoder's and a decoder's may be in different batches.
        self._longest = [max(each, default=0) for each in lengths]
        main = self._longest.index(max(self._longest))
        self.length, self.lengths = self._longest[main] or None, tuple(lengths[main])
        self.shape = Shape(self.size, self.length)
        others = (b for b in self._batches if b is not largest and self._is_like(b, tensors))
        self._batches = [largest, *others]
        guessed = tensors[main].shape if self._axes[main].is_length_guessed else None
        self.guesses = [*self._describe_guesses(counted, guessed)]

    def _read(
        self, batches: Iterable[Any], sizes: Sequence[int]
    ) -> tuple[list[Outline], tuple[Any, Outline], tuple[Any, Outline]]:
        """Keeps a few batches. Gives all outlines, the fullest batch and the heaviest bucket."""
        outlines: list[Outline] = []
        fullest = heaviest = None, Outline([], None)
        for number, batch in enumerate(batches):
            shapes = [tensor.shape for tensor in tensors_in(batch)]
            outlines.append(Outline(shapes, sizes[number] if number < len(sizes) else None))
            read = batch, outlines[-1]
            if number == 0:
                fullest = heaviest = read
            fullest = max(fullest, read, key=lambda each: (each[1].rows, each[1].elements))
            heaviest = max(heaviest, read, key=lambda each: _weight_of_bucket(each[1]))
            self._batches = [batch, *self._batches[:1], *self._batches[1:][-1:]]  # and the first
        return outlines, fullest, heaviest

    def _describe_guesses(self, counted: int | None, sequences: torch.Size | None) -> Iterator[str]:
        size = f"{self.size:,}"
        if self.size != counted and not self.joins_samples:
            yield f"The job's own batch is taken to be {size}, the size of its inputs' first axis."
        if self._is_bucketed:
            yield f"Its batches differ in size. The one of {size} holds most, and stands for all."
        if sequences:
            yield f"The length is taken to be the {self.length:,} in its input of {[*sequences]}."

    @staticmethod
    def _find_size(batch: Any, size: int | None) -> int:
        shapes = [tensor.shape for tensor in tensors_in(batch) if tensor.dim()]
        if size and any(isinstance(v, (list, tuple)) and len(v) == size for v in _values_in(batch)):
            return size
        if size and any(size in shape[:2] or shape[0] % size == 0 for shape in shapes):
            return size
        first, *others = shapes
        if len(first) == 1 and not any(first[0] in shape[:2] for shape in others):
            return max(shapes, key=torch.Size.numel)[0]  # the first may be the classes' weights
        return first[0]

    def _is_like(self, batch: Any, model: list[torch.Tensor]) -> bool:
        """Whether it differs in nothing but its values, its lengths and where it is padded."""

        def outline(tensors: list[torch.Tensor]) -> list[object]:
            return [
                ([n for axis, n in enumerate(t.shape) if axis not in a.lengths], _has_padding(t, a))
                for t, a in zip(tensors, self._axes, strict=False)
            ]

        own = tensors_in(batch)
        return [t.dim() for t in own] == [t.dim() for t in model] and outline(own) == outline(model)

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self._batches)

    def make(self, shape: Shape, sample: int = 0, dtype: torch.dtype | None = None) -> Any:
        """Each tensor is new. Those of floats get `dtype`."""
        batch = self._batches[sample % len(self._batches)]
        tensors = tensors_in(batch)
        rows = self._rows(tensors, shape.batch, sample // len(self._batches))
        places = {id(tensor): number for number, tensor in enumerate(tensors)}

        def resize(tensor: torch.Tensor) -> torch.Tensor:
            number = places[id(tensor)]
            axes = Axes(None) if id(tensor) in per_sample else self._axes[number]
            made = _take_rows(tensor.detach(), axes.batch, rows, self.size)
            for axis in axes.lengths if shape.length and self.length else ():
                share = self._longest[number] / (self.length or 1)
                made = _stretch(made, axis, max(2, round((shape.length or 0) * share)))
            made = made.to(dtype) if dtype and made.dtype == torch.float32 else made
            return made.requires_grad_(tensor.requires_grad)

        lists = [value for value in _values_in(batch) if self._is_list_of_samples(value)]
        per_sample = {*map(id, tensors_in(lists))}
        return map_leaves(self._choose_samples(batch, rows), resize, torch.is_tensor)

    def _rows(self, tensors: list[torch.Tensor], count: int, shift: int) -> list[int]:
        """The most padded row comes first, since a model may drop a mask that has no padding."""
        order = [(row + shift) % self.size for row in range(self.size)]
        for tensor, axes in zip(tensors, self._axes, strict=True):
            if _has_padding(tensor, axes) and len(tensor) == self.size:
                filled = tensor.sum(1)
                order = [*dict.fromkeys([int(filled.argmin()), int(filled.argmax()), *order])]
                if count == 1:
                    return order[1:2] or order[:1]
                break
        return [order[row % self.size] for row in range(count)]

    def _is_list_of_samples(self, value: Any) -> bool:
        """Such as texts, or a detector's images. A pair of tensors in a batch of 2 is not one."""
        if not isinstance(value, (list, tuple)) or len(value) != self.size:
            return False
        tensors = tensors_in(value)
        return not tensors or any(t.shape[:1] != (self.size,) for t in tensors)

    def _choose_samples(self, batch: Any, rows: list[int]) -> Any:
        def choose(value: Any) -> Any:
            return value if torch.is_tensor(value) else type(value)(value[row] for row in rows)

        return map_leaves(batch, choose, self._is_list_of_samples)


def _are_buckets(outlines: list[Outline]) -> bool:
    """Whether sizes differ by more than an epoch's last batch and a shortened one would."""
    most = max((each.rows for each in outlines), default=0)
    return any(0 < each.rows < most - 1 for each in outlines[:-1])


def _weight_of_bucket(outline: Outline) -> float:
    """Of two that hold about as much, the longer counts as more, for its attention."""
    return float(outline.elements / max(1, outline.rows) ** 0.03)


def _values_in(batch: Any) -> Iterator[Any]:
    """All that is below the batch itself."""
    values = batch.values() if isinstance(batch, Mapping) else batch
    for value in values if isinstance(batch, (Mapping, list, tuple)) else ():
        yield value
        yield from _values_in(value)


def _has_padding(tensor: torch.Tensor, axes: Axes) -> bool:
    """Whether it is a mask with both ones and zeros."""
    if (axes.batch, axes.lengths) != (0, (1,)) or tensor.dim() != 2 or not tensor.numel():
        return False
    return bool(((tensor == 0) | (tensor == 1)).all() and tensor.any() and not tensor.all())


def _take_rows(tensor: torch.Tensor, axis: int | None, rows: list[int], size: int) -> torch.Tensor:
    if axis is None:
        return tensor.clone()
    groups = range(0, tensor.shape[axis], size)
    index = torch.tensor([group + row for group in groups for row in rows], device=tensor.device)
    taken = tensor.index_select(axis, index)
    if tensor.dim() == 4 and tensor.stride(1) == 1 < tensor.shape[1]:
        return taken.contiguous(memory_format=torch.channels_last)
    return taken


def _stretch(tensor: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """Takes evenly spaced positions, which keeps the share of padding and of ignored labels."""
    own_length = tensor.shape[axis]
    if own_length == length:
        return tensor
    if tensor.dim() == 2 and not tensor.is_floating_point() and tensor.dtype != torch.bool:
        first = tensor.narrow(axis, 0, 1)
        if own_length > 2 and (tensor.diff(dim=axis) == 1).all() and (first == 0).all():
            positions = torch.arange(length, dtype=tensor.dtype, device=tensor.device)
            return first + positions.unsqueeze(1 - axis)  # which must stay consecutive
    index = torch.linspace(0, own_length - 1, length, device=tensor.device).round().long()
    return tensor.index_select(axis, index)
