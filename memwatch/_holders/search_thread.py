"""Runs a search on a thread of its own, while the job's thread waits.

torch's tracers, modes and profiler, Python's debuggers and its recursion limit all belong to one
thread, so none of the job's see the search. Signal handlers run on the thread that waits, and so
what they raise is never taken for a fault of the search.
"""

from collections.abc import Callable
from typing import TypeVar

from memwatch._runtime.collector import collection_paused
from memwatch._threads import call_with_timeout, native_lock

_Result = TypeVar("_Result")


def run_on_search_thread(work: Callable[[Callable[[], bool]], _Result]) -> _Result:
    """`work` gets a function that returns False once the caller has been interrupted."""
    # The thread outlives this call by a moment, and must hold nothing of the job's by then.
    pending, working = [work], native_lock()

    def run() -> _Result:
        with working:
            return pending[0](lambda: bool(pending))

    with collection_paused():
        try:
            return call_with_timeout(run, seconds=-1)  # the search has its own limits
        finally:
            pending.clear()
            with working:  # after an interruption, until the search has let go of the tensors
                pass
