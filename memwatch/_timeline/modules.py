"""Gives each module call a span, by wrapping Module.__call__.

Global hooks would do the same, but Dynamo traces and guards on them, and torch.compile warns of
them. Dynamo goes past __call__ to the forward, so it compiles the graph that it would have anyway.
"""

import functools
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from memwatch._runtime.dynamo import skip_frame
from memwatch._shim.library import Library


def instrument_modules(shim: Library) -> None:
    call, enter, leave = nn.Module.__call__, shim.enter_module, shim.leave
    # torch's own __call__ does no more than this. Doing it here saves a frame for each module.
    is_stock_call = getattr(getattr(call, "__code__", None), "co_names", ()) == (
        "_compiled_call_impl",
        "_call_impl",
    )

    @skip_frame
    @functools.wraps(call)
    def call_in_span(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # as when a subclass's __call__ calls super()'s
            return call(self, *args, **kwargs)
        place = enter(id(self))
        try:
            if is_stock_call:
                return (self._compiled_call_impl or self._call_impl)(*args, **kwargs)
            return call(self, *args, **kwargs)
        finally:
            leave(place)

    call_in_span.__qualname__ = "Module.__call__"  # by which pickle finds it
    nn.Module.__call__ = call_in_span  # type: ignore[method-assign]
