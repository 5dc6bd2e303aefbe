"""Keeps Python's collector from running the job's finalizers on a thread of memwatch's."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# Not gc.disable(): if the job called that meanwhile, there would be no telling.
_NEVER = 2**31 - 2
_thresholds: list[int] = []


@contextmanager
def collection_paused() -> Iterator[None]:
    if (threshold := gc.get_threshold()[0]) == _NEVER:
        yield
        return
    try:
        _thresholds.append(threshold)
        gc.set_threshold(_NEVER)
        yield
    finally:
        _resume()


def call_with_collection_paused(function: Callable[[], None]) -> None:
    """For a call from C++, which must find the job's garbage as it was.

    Entering collection_paused() makes objects, and any new object can start a collection. So the
    collector is disabled for those microseconds, in which this thread has only just got the GIL.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        paused = ExitStack()
        paused.enter_context(collection_paused())
    finally:
        if was_enabled:
            gc.enable()
    with paused:
        function()


def _resume() -> None:
    if _thresholds and gc.get_threshold()[0] == _NEVER:
        gc.set_threshold(_thresholds[-1])
    _thresholds.clear()


os.register_at_fork(after_in_child=_resume)
