"""Exact figures for a stretch of time, on whichever devices it turns out to use."""

from collections.abc import Iterable
from typing import NamedTuple

from memwatch._backends.backend import Backend, Space
from memwatch._record.statistics import SNAPSHOT_NAMES, UNKNOWN
from memwatch._runtime import counting


class Usage(NamedTuple):
    """Of one device over an interval. Both have a snapshot's figures, with the interval's peaks."""

    space: Space
    start: dict[str, int]
    end: dict[str, int]

    def change(self, name: str) -> int:
        return self.end[name] - self.start[name]


class Interval:
    """It starts when it is made. It neither initialises a GPU nor waits for one."""

    def __init__(self, backends: Iterable[Backend]) -> None:
        # Counting GPUs too early could fix CUDA_VISIBLE_DEVICES before a notebook has set it.
        self._windows = {
            space: backend.start().open_window(space.number)
            for backend in backends
            for space in (backend.visible_spaces() if backend.is_initialised() else backend.spaces)
        }

    def end(self) -> list[Usage]:
        """For the devices that have had anything allocated, and can still be counted."""
        windows, self._windows, usages = self._windows, {}, []
        for space, (window, start) in windows.items():
            end = counting.library().close_window(space.number, window)
            usage = Usage(
                space, *(dict(zip(SNAPSHOT_NAMES, each, strict=True)) for each in (start, end))
            )
            is_used = usage.end["peak_allocated_bytes"] > 0 or usage.change("ooms") > 0
            if is_used and usage.end["allocated_bytes"] != UNKNOWN:
                usages.append(usage)
        return usages
