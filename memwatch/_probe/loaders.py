"""Stands between a job and its DataLoaders."""

import itertools
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from memwatch._probe.axes import is_ambiguous
from memwatch._probe.batches import Samples, tensors_in

# How long to read a data set, in search of its longest batch.
_SECONDS_IF_ALIKE, _SECONDS_IF_VARIED = 1, 5
_LEAST_BATCHES = 3

_real_iter, _real_next_index = DataLoader.__iter__, _BaseDataLoaderIter._next_index


@dataclass
class _Draws:
    """What an iterator's sampler has given it. A sampler of the job's own has no batch_size."""

    sizes: list[int] = field(default_factory=list)
    shortened: int | None = None  # the number of a batch that is to have a sample fewer


_draws: "weakref.WeakKeyDictionary[Any, _Draws]" = weakref.WeakKeyDictionary()


class Source:
    """A DataLoader that may be the one that the job trains on."""

    def __init__(self, loader: "DataLoader[Any]", wants_length: bool) -> None:
        self.loader, self.was_read_whole = loader, False
        self._rest = _real_iter(loader)
        self._draws = _draws.setdefault(self._rest, _Draws())
        self.samples = Samples(self._read(), self._draws.sizes, wants_length)
        self._count = self.samples.count

    def _read(self) -> Iterator[Any]:
        shapes, start, draws = set(), None, self._draws
        for number, batch in enumerate(self._batches()):
            yield batch
            start = start or time.monotonic()  # once the workers have started
            own = tuple(tensor.shape for tensor in tensors_in(batch))
            size = draws.sizes[number] if number < len(draws.sizes) else 1
            if draws.shortened is None and size > 1 and any(is_ambiguous(s, size) for s in own):
                draws.shortened = len(draws.sizes)
            if number != draws.shortened:
                shapes.add(own)
            seconds = _SECONDS_IF_VARIED if len(shapes) > 1 else _SECONDS_IF_ALIKE
            is_enough = number >= max(_LEAST_BATCHES - 1, draws.shortened or 0)
            if is_enough and time.monotonic() - start > seconds:
                return
        self.was_read_whole = True

    def _batches(self) -> Iterator[Any]:
        """None for a shortened batch that the job's collate function refuses."""
        for number in itertools.count():
            try:
                yield next(self._rest)
            except StopIteration:
                return
            except Exception:
                if number != self._draws.shortened:
                    raise
                yield None

    def has_batch(self, number: int) -> bool:
        """Whether an epoch has so many."""
        while self._count < number and not self.was_read_whole:
            self.was_read_whole = next(self._rest, self) is self
            self._count += not self.was_read_whole
        return number <= self._count


class Feed(Iterator[Any]):
    """What iter(loader) gives."""

    def __init__(self, loader: "DataLoader[Any]", draw: Callable[["Feed"], Any]) -> None:
        self.loader, self._draw = loader, draw
        self.drawn = 0
        self.is_trained_on = False  # once a backward pass or an update has followed a draw
        self._real: Iterator[Any] | None = None

    def __next__(self) -> Any:
        return self._draw(self)

    def __len__(self) -> int:
        return len(self.loader)

    def next_unaltered(self) -> Any:
        if self._real is None:
            self._real = _real_iter(self.loader)
        return next(self._real)


def _noting_size(iterator: Any) -> Any:
    indices: Any = _real_next_index(iterator)  # type: ignore[no-untyped-call]
    if isinstance(indices, list) or (iterator._auto_collation and isinstance(indices, Collection)):
        draws = _draws.setdefault(iterator, _Draws())
        if len(draws.sizes) == draws.shortened and len(indices) > 1:
            indices = [*indices][:-1]
        draws.sizes.append(len(indices))
    return indices


def intercept_loaders(draw: Callable[[Feed], Any]) -> None:
    _BaseDataLoaderIter._next_index = _noting_size  # type: ignore[method-assign]
    DataLoader.__iter__ = lambda loader: Feed(loader, draw)  # type: ignore[method-assign,assignment,return-value]
