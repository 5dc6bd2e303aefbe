"""The tools that memwatch is measured beside. PEER names the one that a process runs under."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

warnings.filterwarnings("ignore", ".*Profiler clears events")
_trackers: list[Any] = []


def peer() -> str | None:
    return os.environ.get("PEER")


def install() -> None:
    """For the tools that are on for a whole job."""
    if peer() == "history":
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    elif peer() == "rmm":
        import rmm.statistics
        from rmm.allocators.torch import rmm_torch_allocator

        rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 28)
        rmm.statistics.enable_statistics()
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)


@contextmanager
def watching() -> Iterator[None]:
    """For the tools that are on for a block. What they do as they start and stop is not timed."""
    if peer() == "profiler":
        with torch.profiler.profile(profile_memory=True):
            yield
    elif peer() == "memtracker":
        from torch.distributed._tools.mem_tracker import MemTracker

        _trackers[:] = [MemTracker()]
        with _trackers[0]:
            yield
    else:
        yield


def end_step() -> None:
    """MemTracker raises if it sees a model's second step."""
    for tracker in _trackers:
        tracker.reset_mod_stats()
