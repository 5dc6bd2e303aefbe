"""Runs a search on a thread of its own, while the job's thread waits.

torch's tracers, modes and profiler, Python's debuggers and its recursion limit all belong to one
thread, so none of the job's see the search. Signal handlers run on the thread that waits, and so
what they raise is never taken for a fault of the search.
"""

import gc
import os
from collections.abc import Callable
from typing import TypeVar

from memwatch._errors import raise_if_the_jobs
from memwatch._threads import start_unseen

_Result = TypeVar("_Result")

_pauses: list[None] = []


def _resume_collecting() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_collecting)


def run_apart(work: Callable[[Callable[[], bool]], _Result]) -> _Result:
    """`work` is given a function that says whether its result is still wanted."""
    # The thread outlives this call by a moment, and must hold nothing of the job's by then.
    pending, awaited = [work], [True]
    results: list[_Result] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(pending.pop()(lambda: bool(awaited)))
        except Exception as error:
            errors.append(error)

    wait = None
    try:
        if gc.isenabled():  # or the job's finalizers would run on a thread that is not theirs
            _pauses.append(None)
            gc.disable()
        try:
            wait = start_unseen(run)
        except RuntimeError as error:  # no thread is to be had, as while Python 3.12 exits
            raise_if_the_jobs(error)
            run()
        else:
            wait(-1)
    finally:
        awaited.clear()
        try:
            if wait is not None and not (results or errors):
                wait(-1)
        finally:
            _resume_collecting()
    if errors:
        raise errors.pop()
    return results.pop()
