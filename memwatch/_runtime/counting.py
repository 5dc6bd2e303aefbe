"""Loads the shim and starts each back end, once, and remembers any failure."""

import os
import threading
from collections.abc import Callable

from memwatch._errors import MemwatchError, describe
from memwatch._settings import current_settings
from memwatch._shim.library import Library, load_library

# A failure is kept as its message: an exception would keep frames alive, and their tensors.
_outcomes: dict[str, Library | str] = {}
lock = threading.RLock()
# Set once torch has been instrumented for spans.
tracing: Library | None = None


def _renew_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def once(name: str, attempt: Callable[[], Library]) -> Library:
    """The outcome of the first attempt of that name. Raises MemwatchError if that failed."""
    if name not in _outcomes:
        with lock:
            if name not in _outcomes:
                try:
                    _outcomes[name] = attempt()
                except Exception as error:
                    _outcomes[name] = describe(error)
    if isinstance(outcome := _outcomes[name], str):
        raise MemwatchError(outcome)
    return outcome


def library() -> Library:
    """The shim, built if need be. Raises MemwatchError if there can be none."""
    return once("library", lambda: load_library(current_settings()))


def is_loaded() -> bool:
    return isinstance(_outcomes.get("library"), Library)
