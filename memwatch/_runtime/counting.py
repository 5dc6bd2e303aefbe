"""Loads the shim and starts counting, once for each kind of device, and remembers any failure."""

import os
import threading

from memwatch._errors import MemwatchError, describe
from memwatch._settings import current_settings
from memwatch._shim.library import Library, load_library
from memwatch._shim.sources import torch_has_cuda, torch_is_for_rocm

# A failure is kept as its message: an exception would keep frames alive, and their tensors.
_library: Library | str | None = None
_outcomes: dict[str, Library | str] = {}
lock = threading.RLock()
# Set once torch has been instrumented for spans.
tracing: Library | None = None


def _renew_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def library() -> Library:
    """The shim, built if need be. Raises MemwatchError if there can be none."""
    global _library
    if _library is None:
        with lock:
            if _library is None:
                try:
                    _library = load_library(current_settings())
                except Exception as error:
                    _library = describe(error)
    return _unwrap(_library)


def start(kind: str) -> Library:
    """The shim, counting "cpu" or "cuda". Raises MemwatchError if it cannot."""
    if kind not in _outcomes:
        with lock:
            if kind not in _outcomes:
                _outcomes[kind] = _attempt(kind)
    return _unwrap(_outcomes[kind])


def has_started() -> bool:
    return any(isinstance(outcome, Library) for outcome in list(_outcomes.values()))


def _attempt(kind: str) -> Library | str:
    if kind == "cuda" and torch_is_for_rocm():
        return "ROCm's GPUs cannot be counted. Set MEMWATCH_DEVICES=cpu, or unset MEMWATCH."
    if kind == "cuda" and not torch_has_cuda():
        return "This torch has no CUDA support. Set MEMWATCH_DEVICES=cpu, or install a CUDA build."
    try:
        shim = library()
        if kind == "cuda":
            shim.count_cuda()
        else:
            shim.count_cpu()
    except Exception as error:
        return describe(error)
    return shim


def _unwrap(outcome: Library | str) -> Library:
    if isinstance(outcome, str):
        raise MemwatchError(outcome)
    return outcome


def allocator_replaced_error() -> MemwatchError:
    return MemwatchError(
        "The job has replaced torch's CUDA allocator since memwatch started, so its memory cannot "
        "be counted. Remove that allocator to count CUDA memory."
    )
