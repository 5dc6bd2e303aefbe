"""Turns on what goes beyond counting: no caching, and the release of graph pools."""

import atexit
import functools
import sys
import weakref
from typing import Any

import torch

from memwatch._errors import describe, warn
from memwatch._runtime.objects import when_freed
from memwatch._settings import Settings
from memwatch._shim.library import Library


def manage_cuda(shim: Library, settings: Settings) -> None:
    inductor_is_loaded = "torch._inductor.cudagraph_trees" in sys.modules
    try:
        shim.manage_cuda(settings.no_caching, settings.release_pools, inductor_is_loaded)
    except Exception as error:
        warn(describe(error))
        return
    _wrap_graph_methods(shim)
    atexit.register(shim.stop_releasing_pools)  # the driver is about to take everything back


def _wrap_graph_methods(shim: Library) -> None:
    """torch tells the allocator of a capture's end too late for CUDA to say which streams took
    part, and up to 2.12 not at all if the capture failed. Nor does it say which graph of a shared
    pool has been destroyed.
    """
    capture_end, reset = torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.reset
    watchers: dict[int, weakref.ref[torch.cuda.CUDAGraph]] = {}

    @functools.wraps(capture_end)
    def ending(self: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
        watchers[id(self)] = when_freed(self, functools.partial(shim.graph_is_going, id(self)))
        shim.capture_is_ending(id(self))
        try:
            return capture_end(self, *args, **kwargs)
        except BaseException:
            shim.capture_has_failed()
            raise

    @functools.wraps(reset)
    def resetting(self: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
        shim.graph_is_going(id(self))
        return reset(self, *args, **kwargs)

    torch.cuda.CUDAGraph.capture_end = ending  # type: ignore[method-assign]
    torch.cuda.CUDAGraph.reset = resetting  # type: ignore[method-assign]
