"""Keeps memwatch's code out of torch.compile's way, without importing Dynamo, which is slow."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _set_strategy(function: Callable[..., Any], callee_action: str) -> None:
    with suppress(AttributeError):  # on a torch that is too old, which is refused by name later
        frames = torch._C._dynamo.eval_frame
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, getattr(action, callee_action))
        frames.set_code_exec_strategy(function.__code__, strategy)


def skip_frame(function: _Function) -> _Function:
    """For a wrapper: Dynamo starts no compilation at it, and treats what it calls as usual."""
    _set_strategy(function, "DEFAULT")
    return function


def never_compiled(function: _Function) -> _Function:
    """Dynamo starts no compilation at it or below it, but may still inline it into its caller."""
    _set_strategy(function, "SKIP")
    return function


def breaks_the_graph(function: _Function) -> _Function:
    """What torch.compiler.disable does. Under fullgraph=True, the error gives the reason."""
    reason = "memwatch reads live values here, so this must be outside compiled code"
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    return never_compiled(function)


def assume_constant_result(function: _Function) -> _Function:
    """What torch.compiler.assume_constant_result does."""
    vars(function).update(_dynamo_marked_constant=True)
    return function
