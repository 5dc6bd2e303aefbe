"""Steps of real models, with random weights. All but one are bound by launches."""

import random
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from transformers import GPT2Config, GPT2LMHeadModel

Step = Callable[[], None]


def _training(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def resnet50(device: str, batch: int = 2) -> Step:
    with torch.device(device):
        model = torchvision.models.resnet50()
        images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return _training(model, lambda: torch.nn.functional.cross_entropy(model(images), labels))


def gpu_bound(device: str) -> Step:
    return resnet50(device, batch=64)


def _gpt2(device: str, length: int = 64) -> tuple[Any, torch.Tensor]:
    """In bfloat16 on a GPU, so that all of the processes fit on one."""
    with torch.device(device):
        model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50_000, (2, length))
    return model if device == "cpu" else model.bfloat16(), tokens


def gpt2(device: str) -> Step:
    model, tokens = _gpt2(device)
    model.loss_type = "ForCausalLM"
    return _training(model, lambda: model(tokens, labels=tokens).loss)


def varying_shapes(device: str) -> Step:
    """GPT-2 on sequences of 33 lengths, in the same random order in every process."""
    (model, tokens), generator = _gpt2(device, length=160), random.Random(0)
    model.loss_type, lengths = "ForCausalLM", range(32, 161, 4)

    def loss_at(length: int) -> Any:
        batch = tokens[:, :length].contiguous()
        return model(batch, labels=batch).loss

    for length in lengths:  # cuDNN takes a tenth of a second to plan for each
        loss_at(length).backward()
    return _training(model, lambda: loss_at(generator.choice(lengths)))


def decoding(device: str) -> Step:
    """One token, which the host waits for, as a server does. Each is the 65th."""
    model, tokens = _gpt2(device)
    with torch.no_grad():
        cache = model.eval()(tokens[:1]).past_key_values

    @torch.no_grad()
    def step() -> None:
        model(tokens[:1, -1:], past_key_values=cache).logits.argmax().item()
        cache.crop(-1)

    return step
