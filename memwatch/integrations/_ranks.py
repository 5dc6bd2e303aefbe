"""Finds the worst rank through torch.distributed's store.

A collective would wait for the GPU, and would hang the job if one rank lacked the callback.
"""

import json
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from torch import distributed

from memwatch._errors import describe, warn

Figures = dict[str, int]

_MAX_PENDING = 8
_POLL_SECONDS = 0.0005
_numbers = count()  # the same on every rank, as each starts the same trainings in the same order


class RankExchange:
    def __init__(self) -> None:
        is_group = distributed.is_available() and distributed.is_initialized()
        self._size = distributed.get_world_size() if is_group else 1
        self._prefix = f"memwatch/{next(_numbers)}/"
        self._pending: list[int] = []  # on rank 0, the steps that some rank has yet to share
        self._has_waited_in_vain = False

    def share(self, step: int, figures: Figures) -> None:
        if self._size == 1:
            return
        try:
            rank = distributed.get_rank()
            _store().append(self._key(step), json.dumps([rank, figures]) + "\n")
            self._pending += [step] * (rank == 0 and step not in self._pending)
            if len(self._pending) > _MAX_PENDING:
                _store().delete_key(self._key(self._pending.pop(0)))
        except Exception as error:
            self._give_up(error)

    def worst(self, wait_seconds: float = 0) -> Iterator[tuple[int, Figures]]:
        """On rank 0, each step that all ranks have now shared, with the worst one's figures."""
        deadline = time.monotonic() + wait_seconds * (not self._has_waited_in_vain)
        while self._pending:
            if (by_rank := self._take(step := self._pending[0])) is not None:
                self._has_waited_in_vain = False
                yield step, _worst_of(by_rank)
            elif time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            else:
                self._has_waited_in_vain |= wait_seconds > 0
                return

    def _take(self, step: int) -> dict[int, Figures] | None:
        try:
            # This rank has written to the key, so get() does not block.
            by_rank = dict(map(json.loads, _store().get(self._key(step)).splitlines()))
            if len(by_rank) < self._size:
                return None
            _store().delete_key(self._key(self._pending.pop(0)))
        except Exception as error:
            self._give_up(error)
            return None
        return by_rank

    def _key(self, step: int) -> str:
        return f"{self._prefix}{step}"

    def _give_up(self, error: Exception) -> None:
        self._size, self._pending = 1, []
        warn(f"{describe(error)} The logs go on without the worst rank's figures.")


def _store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def _worst_of(by_rank: dict[int, Figures]) -> Figures:
    """The one with the least headroom, or on CPUs the highest peak."""

    def room(rank: int) -> int:
        figures = by_rank[rank]
        return figures.get("headroom_bytes", -figures["peak_allocated_bytes"])

    if not all(by_rank.values()):
        return {}
    rank = min(sorted(by_rank), key=room)
    named = {f"memwatch/worst_rank_{name}": value for name, value in by_rank[rank].items()}
    return {"memwatch/worst_rank": rank, **named}
