"""Installs the hooks that make spans. They stay, and cost little while no span is wanted."""

from memwatch._runtime import counting, profiling
from memwatch._shim.sources import torch_has_cuda
from memwatch._shim.tracing import Tracing
from memwatch._timeline.graphs import instrument_graphs
from memwatch._timeline.modules import instrument_modules
from memwatch._timeline.regions import instrument_regions


def instrument_spans() -> Tracing:
    """Safe to repeat. Raises MemwatchError if there can be no spans."""
    tracing = counting.library().tracing
    with counting.lock:
        if counting.tracing is None:
            tracing.follow_autograd()
            counting.tracing = tracing
            instrument_modules(tracing)
            profiling.update_landmarks()
            instrument_regions(tracing)
            if torch_has_cuda():
                instrument_graphs(tracing)
    return tracing
