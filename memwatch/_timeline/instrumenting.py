"""Puts in all that makes spans. It stays in, and does next to nothing while none are wanted."""

from memwatch._runtime import counting
from memwatch._shim.sources import torch_has_cuda
from memwatch._shim.tracing import Tracing
from memwatch._timeline.graphs import follow_graphs
from memwatch._timeline.modules import follow_modules
from memwatch._timeline.regions import follow_regions


def follow_spans() -> Tracing:
    """Safe to repeat. Raises MemwatchError if there can be no spans."""
    tracing = counting.library().tracing
    with counting.lock:
        if counting.tracing is None:
            tracing.follow_autograd()
            counting.tracing = tracing
            follow_modules(tracing)
            follow_regions(tracing)
            if torch_has_cuda():
                follow_graphs(tracing)
    return tracing
