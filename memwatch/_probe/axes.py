"""Finds which axis of each of a batch's tensors counts its samples, and which their length."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_LEAST_LENGTH = 8  # a narrower tensor of integers is more likely to hold fields than tokens


class Axes(NamedTuple):
    batch: int | None
    lengths: tuple[int, ...] = ()
    is_length_guessed: bool = False  # another axis might as well be the length


class Outline(NamedTuple):
    """Of a batch that has been read."""

    shapes: list[torch.Size]
    size: int | None  # its count of samples, if the DataLoader says

    @property
    def elements(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    @property
    def rows(self) -> int:
        """0 if it has no tensor to resize."""
        first = next((shape[0] for shape in self.shapes if shape), None)
        return 0 if first is None else self.size or first


def find_axes(
    tensors: list[torch.Tensor], size: int, outlines: Sequence[Outline], wants_length: bool
) -> list[Axes]:
    """`outlines` are of all batches that are built as this one, which has `size` samples."""
    found = []
    for number, tensor in enumerate(tensors):
        seen = [(each.shapes[number], each.size or size) for each in outlines]
        batch = _batch_axis(tensor.shape, size, seen)
        found.append(_with_length(tensor, batch, [shape for shape, _ in seen], wants_length))
    if wants_length and not any(axes.lengths for axes in found):
        found = _with_last_axis(tensors, found)
    known = {t.shape[a.lengths[0]] for t, a in zip(tensors, found, strict=True) if a.lengths}
    return [
        axes if axes.lengths or axes.batch is None else _alongside(tensor, axes.batch, known)
        for tensor, axes in zip(tensors, found, strict=True)
    ]


def is_ambiguous(shape: torch.Size, size: int) -> bool:
    """Only a batch of another size can show which of its first two axes has the samples."""
    return shape[:2] == (size, size)


def _batch_axis(shape: torch.Size, size: int, seen: list[tuple[torch.Size, int]]) -> int | None:
    """0 for most, which may have several rows for a sample. 1 for a sequence-first tensor."""
    if is_ambiguous(shape, size):
        return int(any(other[1] == count != other[0] for other, count in seen if count != size))
    if shape[1:2] == (size,):
        return 1
    return 0 if shape and shape[0] and shape[0] % size == 0 else None


def _with_length(
    tensor: torch.Tensor, batch: int | None, shapes: list[torch.Size], wants_length: bool
) -> Axes:
    if batch is None:
        return Axes(None)
    others = [axis for axis in range(tensor.dim()) if axis != batch]
    varying = [axis for axis in others if len({shape[axis] for shape in shapes}) > 1]
    if varying:
        return Axes(batch, (varying[0],) if len(varying) == 1 else ())
    has_vectors = tensor.is_floating_point()
    is_sequence = tensor.dim() == 3 and wants_length if has_vectors else tensor.dim() == 2
    if is_sequence and tensor.shape[others[0]] >= _LEAST_LENGTH:
        return Axes(batch, (others[0],), is_length_guessed=has_vectors)
    return Axes(batch)


def _with_last_axis(tensors: list[torch.Tensor], found: list[Axes]) -> list[Axes]:
    """For waveforms, or several choices of tokens, all equally long."""
    shape = max(tensors, key=torch.numel).shape
    if len(shape) not in (2, 3) or shape[-1] < _LEAST_LENGTH:
        return found
    return [
        Axes(0, (len(shape) - 1,), True) if axes.batch == 0 and tensor.shape == shape else axes
        for tensor, axes in zip(tensors, found, strict=True)
    ]


def _alongside(tensor: torch.Tensor, batch: int, lengths: set[int]) -> Axes:
    """For a tensor that may go with a sequence: its embeddings, its weights or a square mask."""
    shape = tensor.shape
    if tensor.dim() in (3, 4) and shape[-1] == shape[-2] and shape[-1] in lengths:
        is_mask = tensor.dim() == 3 or shape[1] == 1
        return Axes(batch, (tensor.dim() - 2, tensor.dim() - 1) if is_mask else ())
    is_sequence = tensor.dim() in (2, 3) and shape[1 - batch] in lengths
    return Axes(batch, (1 - batch,) if is_sequence else ())
