"""Tells the shim of an optimizer step's closure, whose allocations are not the optimizer's.

The closure is only looked at: the optimizer gets the very object that the job gave it.
"""

import functools
import inspect
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from memwatch._runtime.dynamo import never_compiled
from memwatch._shim.library import Library

_MAX_WRAPPERS = 32


def instrument_closures(tracing: Library) -> None:
    kept: dict[int, CodeType] = {}

    @never_compiled
    def before_step(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_dynamo_compiling():
            return
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None and (key := _code_id(closure, kept)):
            tracing.note_closure(key)

    register_optimizer_step_pre_hook(before_step)


def _code_id(closure: Any, kept: dict[int, CodeType]) -> int:
    """id() of the innermost function's code, since the step may share a decorator's. 0 if none."""
    key = 0
    for _ in range(_MAX_WRAPPERS):
        kind = type(closure)
        if kind is FunctionType:
            kept[key := id(closure.__code__)] = closure.__code__
            closure = vars(closure).get("__wrapped__")
        elif kind is MethodType:
            closure = closure.__func__
        elif kind is functools.partial:
            closure = closure.func
        elif type(closure := inspect.getattr_static(kind, "__call__", None)) is not FunctionType:
            break
    return key
