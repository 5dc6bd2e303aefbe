"""Installs the hooks that make spans. They stay, and cost little while no span is wanted."""

from memwatch._runtime import counting, profiling
from memwatch._shim.library import Library
from memwatch._shim.sources import torch_has_cuda
from memwatch._timeline.graphs import instrument_graphs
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
            if torch_has_cuda():
                instrument_graphs(shim)
    return shim
