"""Makes batches of any size from a job's own, whatever holds their tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from memwatch._plan.messages import CannotPlanError, Shape

_LEAST_LENGTH = 8  # a narrower tensor of integers is more likely to hold fields than tokens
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


class _Axes(NamedTuple):
    batch: int | None
    lengths: tuple[int, ...] = ()


class Samples:
    """A few of a job's batches. The first is the largest, and stands for them all."""

    def __init__(self, batches: Iterable[Any], sizes: Sequence[int], wants_length: bool) -> None:
        """`sizes` has each batch's count of samples, once that batch has been read, or is empty.

        `wants_length` finds a length in floats too.
        """
        self._batches: list[Any] = []
        shapes: list[list[torch.Size]] = []
        largest: tuple[int, Any] = -1, None
        size = None
        for number, batch in enumerate(batches):
            tensors = tensors_in(batch)
            shapes.append([tensor.shape for tensor in tensors])
            if (elements := sum(map(torch.numel, tensors))) > largest[0]:
                largest = elements, batch
                size = sizes[number] if number < len(sizes) else None
            self._batches = [batch, *self._batches[:1], *self._batches[1:][-1:]]  # and the first
        self.count = len(shapes)
        tensors = tensors_in(largest[1])
        if not any(tensor.dim() for tensor in tensors):
            kind = type(largest[1]).__name__
            raise CannotPlanError(
                f"The job's batch, a {kind}, has no tensor that could be resized."
            )
        shapes = [each for each in shapes if [*map(len, each)] == [t.dim() for t in tensors]]
        self.size = self._find_size(largest[1], size)
        self.is_size_guessed = self.size != size
        if not self.size:
            raise CannotPlanError("The job's batch is empty, so it cannot be resized.")
        self._axes = self._find_axes(tensors, shapes, wants_length)
        # Each tensor's longest, since an encoder's and a decoder's may be in different batches.
        self._longest = [
            max(each[number][axes.lengths[0]] for each in shapes) if axes.lengths else 0
            for number, axes in enumerate(self._axes)
        ]
        main = next((number for number, length in enumerate(self._longest) if length), None)
        self.length = None if main is None else self._longest[main]
        self.lengths = () if main is None else tuple(
            each[main][self._axes[main].lengths[0]] for each in shapes
        )  # fmt: skip
        self.shape = Shape(self.size, self.length)
        others = (b for b in self._batches if b is not largest[1] and self._is_like(b, tensors))
        self._batches = [largest[1], *others]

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

    def _find_axes(
        self, tensors: list[torch.Tensor], shapes: list[list[torch.Size]], wants_length: bool
    ) -> list[_Axes]:
        found = []
        for number, tensor in enumerate(tensors):
            batch = self._batch_axis(tensor)
            lengths: tuple[int, ...] = ()
            if batch is not None and tensor.dim() in (2, 3):
                others = [axis for axis in range(tensor.dim()) if axis != batch]
                varying = [a for a in others if len({each[number][a] for each in shapes}) > 1]
                is_whole = not tensor.is_floating_point()
                is_sequence = tensor.dim() == 2 if is_whole else tensor.dim() == 3 and wants_length
                if len(varying) == 1:
                    lengths = (varying[0],)
                elif is_sequence and not varying and tensor.shape[others[0]] >= _LEAST_LENGTH:
                    lengths = (others[0],)
            found.append(_Axes(batch, lengths))
        known = {t.shape[a.lengths[0]] for t, a in zip(tensors, found, strict=True) if a.lengths}
        return [
            axes if axes.lengths or axes.batch is None else _alongside(tensor, axes.batch, known)
            for tensor, axes in zip(tensors, found, strict=True)
        ]

    def _batch_axis(self, tensor: torch.Tensor) -> int | None:
        """0 for most, which may have several rows for a sample. 1 for a sequence-first tensor."""
        if tensor.dim() > 1 and tensor.shape[0] != self.size and tensor.shape[1] == self.size:
            return 1
        return 0 if tensor.dim() and len(tensor) and len(tensor) % self.size == 0 else None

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
            axes = _Axes(None) if id(tensor) in per_sample else self._axes[number]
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


def _values_in(batch: Any) -> Iterator[Any]:
    """All that is below the batch itself."""
    values = batch.values() if isinstance(batch, Mapping) else batch
    for value in values if isinstance(batch, (Mapping, list, tuple)) else ():
        yield value
        yield from _values_in(value)


def _alongside(tensor: torch.Tensor, batch: int, lengths: set[int]) -> _Axes:
    """For a tensor that may go with a sequence: its embeddings, its weights or a square mask."""
    shape = tensor.shape
    if tensor.dim() in (3, 4) and shape[-1] == shape[-2] and shape[-1] in lengths:
        is_mask = tensor.dim() == 3 or shape[1] == 1
        return _Axes(batch, (tensor.dim() - 2, tensor.dim() - 1) if is_mask else ())
    is_sequence = tensor.dim() in (2, 3) and shape[1 - batch] in lengths
    return _Axes(batch, (1 - batch,) if is_sequence else ())


def _has_padding(tensor: torch.Tensor, axes: _Axes) -> bool:
    """Whether it is a mask with both ones and zeros."""
    if axes != (0, (1,)) or tensor.dim() != 2 or not tensor.numel():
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
