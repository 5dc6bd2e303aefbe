"""Makes each call of compiled code one span, and hides the modules that run eagerly within it."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from memwatch._imports import after_import
from memwatch._runtime.dynamo import never_compiled
from memwatch._runtime.objects import live_instances
from memwatch._shim.library import NO_MODULE, Library

_EVAL_FRAME = "torch._dynamo.eval_frame"
_MODULE_CALLS = ("__call__", "_call_impl", "_wrapped_call_impl")


class _Region:
    """One of the hooks that Dynamo runs around a compiled call, outside all that it traces."""

    def __init__(self, shim: Library, function: object) -> None:
        self._shim = shim
        name = getattr(function, "__name__", None)
        inner = getattr(function, "__self__" if name in _MODULE_CALLS else "__wrapped__", None)
        if isinstance(function, nn.Module) or isinstance(inner, nn.Module):
            self._label = NO_MODULE  # the module's own span is the region's
        else:
            self._label = shim.label(f"compiled {name or type(function).__name__}")

    @never_compiled
    def __call__(self) -> Callable[[], object]:
        return functools.partial(self._shim.leave, self._shim.enter_region(self._label))

    def add_to(self, context: Any) -> None:
        others = [hook for hook in context.enter_exit_hooks if not isinstance(hook, _Region)]
        context.enter_exit_hooks = [self, *others]


def instrument_regions(shim: Library) -> None:
    if _EVAL_FRAME in sys.modules:
        _instrument_new(shim)
        _instrument_existing(shim)
    else:
        after_import(_EVAL_FRAME, lambda: _instrument_new(shim))


def _instrument_new(shim: Library) -> None:
    kind = sys.modules[_EVAL_FRAME].OptimizeContext
    wrap = kind.__call__

    @functools.wraps(wrap)
    def wrap_in_region(context: Any, fn: Any) -> Any:
        wrapped = wrap(context, fn)
        _Region(shim, fn).add_to(context)
        return wrapped

    kind.__call__ = wrap_in_region


def _instrument_existing(shim: Library) -> None:
    for function in live_instances(types.FunctionType):
        if function.__code__.co_name == "compile_wrapper" and function.__closure__:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
            if {"self", "fn"} <= cells.keys():
                context = cells["self"].cell_contents
                if isinstance(context, sys.modules[_EVAL_FRAME].OptimizeContext):
                    _Region(shim, cells["fn"].cell_contents).add_to(context)
