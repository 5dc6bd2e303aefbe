"""Tells the shim which graph is being captured or replayed, which the allocator is not told."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from memwatch._runtime.dynamo import never_compiled
from memwatch._runtime.objects import when_freed
from memwatch._shim.library import Library


class _Captured:
    def __init__(self, shim: Library, graph: object) -> None:
        self.span = shim.open_capture_span()
        self.id = shim.capture_has_begun()
        # A graph whose handle was given out may live on in a copy, and so keeps its events.
        self.raw_handles: set[int] = set()
        self.cleanups: list[Callable[[], object]] = [
            functools.partial(shim.close_scope, self.span),
            functools.partial(shim.forget_graph, self.id, self.raw_handles),
            functools.partial(_captured.pop, id(graph), None),
        ]
        self._reference = when_freed(graph, *self.cleanups)


_captured: dict[int, _Captured] = {}  # by the graph's id()


def _wrapping(method: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    def replace(wrapper: Callable[..., Any]) -> None:
        wrapper = functools.wraps(method)(never_compiled(wrapper))
        setattr(torch.cuda.CUDAGraph, method.__name__, wrapper)

    return replace


def instrument_graphs(shim: Library) -> None:
    kind = torch.cuda.CUDAGraph
    begin, replay = kind.capture_begin, kind.replay
    reset, give_raw_graph = kind.reset, kind.raw_cuda_graph

    def forget(graph: object) -> None:
        if known := _captured.get(id(graph)):
            for call in known.cleanups:
                call()

    @_wrapping(begin)
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        forget(self)
        _captured[id(self)] = _Captured(shim, self)

    def close_span_after(end: Callable[..., None]) -> None:
        @_wrapping(end)
        def _(self: Any, *args: Any, **kwargs: Any) -> None:
            try:
                end(self, *args, **kwargs)
            finally:
                if known := _captured.get(id(self)):
                    shim.close_scope(known.span)

    for name in {"capture_end", "capture_end_pre"} & vars(kind).keys():
        close_span_after(getattr(kind, name))

    @_wrapping(replay)
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        known = _captured.get(id(self))
        place = shim.replay_begins(known.id if known else 0)
        try:
            replay(self, *args, **kwargs)
        finally:
            shim.replay_ends(place)

    @_wrapping(reset)
    def _(self: Any, *args: Any, **kwargs: Any) -> None:
        reset(self, *args, **kwargs)
        forget(self)

    @_wrapping(give_raw_graph)
    def _(self: Any, *args: Any, **kwargs: Any) -> int:
        handle = give_raw_graph(self, *args, **kwargs)
        if known := _captured.get(id(self)):
            known.raw_handles.add(handle)
        return handle
