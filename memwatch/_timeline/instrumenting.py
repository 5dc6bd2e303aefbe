"""Installs the hooks that make spans. They stay, and cost little while no span is wanted."""

from memwatch._backends.spaces import BACKENDS
from memwatch._runtime import counting, profiling
from memwatch._shim.library import Library
from memwatch._timeline.modules import instrument_modules
from memwatch._timeline.regions import instrument_regions


def instrument_spans() -> Library:
    """Safe to repeat. Raises MemwatchError if there can be no spans."""
    shim = counting.library()
    with counting.lock:
        if counting.tracing is None:
            shim.follow_autograd()
            counting.tracing = shim
            profiling.follow_models()
            instrument_modules(shim)
            profiling.update_landmarks()
            instrument_regions(shim)
            for backend in BACKENDS.values():
                backend.instrument_spans(shim)
    return shim
