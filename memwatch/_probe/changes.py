"""Makes a change to a live model, in a way that can be undone."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.jit import ScriptModule
from torch.utils.checkpoint import checkpoint

from memwatch._plan.messages import AUTOCAST, BF16_WEIGHTS, CHECKPOINTING
from memwatch._probe.model import Model, live_modules

_ABSENT = object()


def patch(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    """Sets an attribute until `undo` is closed."""
    if (before := vars(owner).get(name, _ABSENT)) is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, before)
    setattr(owner, name, value)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def possible_changes(model: Model) -> list[str]:
    changes = [CHECKPOINTING] if model.blocks else []
    weights = [tensor for tensor in model.tensors() if isinstance(tensor, nn.Parameter)]
    in_fp32 = sum(weight.numel() for weight in weights if weight.dtype == torch.float32)
    if 2 * in_fp32 > sum(map(torch.numel, weights)):
        changes.append(AUTOCAST)
        if all(type(weight) is nn.Parameter for weight in weights):  # not sharded or quantised
            changes.append(BF16_WEIGHTS)
    return changes


class Changes:
    """The changes that are in force."""

    def __init__(self, device: torch.device) -> None:
        self.names: tuple[str, ...] = ()
        self._device_type = device.type
        self._undo = ExitStack()

    def set(self, names: tuple[str, ...], model: Model) -> None:
        self._undo.close()
        self.names = names
        if CHECKPOINTING in names:
            _checkpoint(model, self._undo)
        if BF16_WEIGHTS in names:
            _hold_in_bf16(model, self._undo)
        if AUTOCAST in names:
            self._autocast(model)

    def _autocast(self, model: Model) -> None:
        """It is on from the start of a step, or from a call of the model, until backward begins.

        So it covers the loss wherever that is, even inside a job's own `autocast(enabled=False)`.
        """
        device_type = self._device_type
        self._undo.callback(
            torch.set_autocast_dtype, device_type, torch.get_autocast_dtype(device_type)
        )
        self._undo.callback(torch.autocast_decrement_nesting)
        self._undo.callback(self.leave_forward)
        torch.autocast_increment_nesting()  # or each inner autocast would drop the cached casts
        for root in model.roots:
            hook = root.register_forward_pre_hook(
                lambda *_: None if is_compiling() else self.enter_forward()
            )
            self._undo.callback(hook.remove)

    def enter_forward(self) -> None:
        if AUTOCAST in self.names and not is_in_backward():
            torch.set_autocast_dtype(self._device_type, torch.bfloat16)
            torch.set_autocast_enabled(self._device_type, True)

    def leave_forward(self) -> None:
        if AUTOCAST in self.names:
            torch.set_autocast_enabled(self._device_type, False)
            torch.clear_autocast_cache()

    @property
    def input_dtype(self) -> torch.dtype | None:
        return torch.bfloat16 if BF16_WEIGHTS in self.names else None


def _checkpoint(model: Model, undo: ExitStack) -> None:
    def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)

    if model.having("transformers", "GradientCheckpointingLayer"):
        # Its own switch, which also turns off the cache of keys and values.
        for module in model.modules:
            if hasattr(module, "gradient_checkpointing"):
                patch(undo, module, "gradient_checkpointing", True)
                function = partial(checkpoint, use_reentrant=False)
                patch(undo, module, "_gradient_checkpointing_func", function)
                patch(undo, module, "training", True)  # without which the switch does nothing
    else:
        for block in model.blocks:
            patch(undo, block, "forward", recomputed(block.forward))


def _hold_in_bf16(model: Model, undo: ExitStack) -> None:
    """Casts in place, since there may be no room for both. Undoing it restores no values."""

    def cast(tensors: list[torch.Tensor], dtype: torch.dtype) -> None:
        for tensor in tensors:
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.to(dtype)
            if gradient is not None:
                tensor.grad = gradient.to(dtype)

    def cast_inputs(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        weight = module.weight
        if weight.dtype == torch.float32 and torch.is_autocast_enabled(weight.device.type):
            return inputs
        return tuple(
            each.to(weight.dtype) if torch.is_tensor(each) and each.dtype in types else each
            for each in inputs
        )

    types = torch.float32, torch.bfloat16
    adapters = {
        id(parameter)
        for layer in model.having("peft", "BaseTunerLayer")
        for parameter in layer.parameters()
        if parameter.requires_grad
    }
    tensors = [t for t in model.tensors() if t.dtype == torch.float32 and id(t) not in adapters]
    undo.callback(cast, tensors, torch.float32)
    cast(tensors, torch.bfloat16)
    # For inputs that the job makes itself, such as noise, and for a second model that stays in
    # float32, such as a teacher.
    own = {*map(id, model.modules)}
    for module in (*model.modules, *(each for each in live_modules() if id(each) not in own)):
        if isinstance(module, ScriptModule):  # which takes no hooks
            continue
        weight = module._parameters.get("weight")
        wanted = torch.bfloat16 if id(module) in own else torch.float32
        if weight is not None and weight.dtype == wanted:
            undo.callback(module.register_forward_pre_hook(cast_inputs).remove)


def forget_compiled_code(sizes_vary: bool) -> None:
    """Dynamo has no guard against a new hook.

    Code for one shape compiles in half the time of code for any. So Dynamo keeps what it knows of
    the sizes only if it would have to compile both.
    """
    dynamo = sys.modules["torch._dynamo"]
    known = dict(dynamo.pgo.get_code_state()) if sizes_vary else {}
    dynamo.reset_code_caches()
    dynamo.pgo.get_code_state().update(known)


def compilations() -> int:
    return int(sys.modules["torch._dynamo"].utils.counters["stats"]["unique_graphs"])
