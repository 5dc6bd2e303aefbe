"""Exact figures for a stretch of time, on whichever devices it turns out to use."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from memwatch._record.statistics import SNAPSHOT_NAMES, UNKNOWN
from memwatch._runtime import counting
from memwatch._shim.library import CPU, MAX_CUDA_DEVICES


class Usage(NamedTuple):
    """Of one device over an interval. Both have a snapshot's figures, with the interval's peaks."""

    number: int
    start: dict[str, int]
    end: dict[str, int]

    def change(self, name: str) -> int:
        return self.end[name] - self.start[name]


class Interval:
    """It starts when it is made. It neither initialises CUDA nor waits for a GPU."""

    def __init__(self, kinds: Iterable[str]) -> None:
        self._windows = {
            number: counting.start(kind).open_window(number)
            for kind in kinds
            for number in ([CPU] if kind == "cpu" else range(_possible_gpus()))
        }

    def end(self) -> list[Usage]:
        """For the devices that have had anything allocated, and can still be counted."""
        windows, self._windows, usages = self._windows, {}, []
        for number, (window, start) in windows.items():
            end = counting.library().close_window(number, window)
            usage = Usage(
                number, *(dict(zip(SNAPSHOT_NAMES, each, strict=True)) for each in (start, end))
            )
            is_used = usage.end["peak_allocated_bytes"] > 0 or usage.change("ooms") > 0
            usages += [usage] * (is_used and usage.end["allocated_bytes"] != UNKNOWN)
        return usages


def _possible_gpus() -> int:
    """Counting them too early could fix CUDA_VISIBLE_DEVICES before a notebook has set it."""
    return torch._C._cuda_getDeviceCount() if torch.cuda._initialized else MAX_CUDA_DEVICES
