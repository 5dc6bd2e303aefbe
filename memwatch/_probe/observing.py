"""Watches a step that is not compiled, for what decides which changes apply."""

import sys
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from memwatch._probe.changes import patch


class Observer:
    def __init__(self, device: torch.device, undo: ExitStack) -> None:
        self._device_type = device.type
        self.called: dict[int, nn.Module] = {}
        self.inputs: Counter[tuple[int, ...]] = Counter()  # as in Recording
        self.given_shapes: set[tuple[int, ...]] = set()
        self.autocast = ""
        self.would_compile = False
        self.logits = 0, 0  # the positions and classes of the widest cross-entropy
        undo.callback(nn.modules.module.register_module_forward_pre_hook(self._note_call).remove)
        cross_entropy = torch._C._nn.cross_entropy_loss

        def noting_loss(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if logits.dim() > 1 and logits.requires_grad and logits.shape[1] > self.logits[1]:
                self.logits = logits.numel() // logits.shape[1], logits.shape[1]
            return cross_entropy(logits, *args, **kwargs)

        frames = sys.modules["torch._dynamo.eval_frame"]
        choose_callback = frames._callback_from_stance

        def noting_compiler(callback: object) -> object:
            self.would_compile |= callable(callback)
            return choose_callback(callback)

        patch(undo, torch._C._nn, "cross_entropy_loss", noting_loss)
        patch(undo, frames, "_callback_from_stance", noting_compiler)

    def _note_call(self, module: nn.Module, arguments: tuple[object, ...]) -> None:
        if arguments and type(first := arguments[0]) is torch.Tensor and not first.is_nested:
            self.inputs[tuple(first.shape)] += first.numel()
            if not first.requires_grad:
                self.given_shapes.add(tuple(first.shape))
        if id(module) in self.called:
            return
        self.called[id(module)] = module
        if torch.is_autocast_enabled(self._device_type):
            self.autocast = str(torch.get_autocast_dtype(self._device_type)).removeprefix("torch.")
