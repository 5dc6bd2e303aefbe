"""What a block is for, where only its life shows that."""

import copy
import gc
import io
import os
import threading
import time

import pytest
import torch
from torch import nn

import memwatch
from tests.profile.test_sites import use_up_the_exact_blocks
from tests.support import MiB, block, on_a_thread

pytestmark = [pytest.mark.job(MEMWATCH="1"), pytest.mark.preload("torch._dynamo")]


def kinds(device, at="now"):
    by_kind = memwatch.profile(device, at=at).by("kind")
    return {kind: size // MiB for kind, size in by_kind.items() if size >= MiB}


def weight_on(device):
    weight = nn.Parameter(block(2, device).view(torch.float32))
    weight.grad = torch.empty(1, device=device).expand_as(weight)
    nn.Module().register_parameter("weight", weight)
    return weight


def test_loaded_state_is_told_from_the_rest_of_its_checkpoint(device):
    weight, file = weight_on(device), io.BytesIO()
    optimizer = torch.optim.Adam([weight], foreach=False)
    optimizer.step()
    torch.save({"weight": weight.detach(), "optimizer": optimizer.state_dict()}, file)
    optimizer = torch.optim.Adam([weight], foreach=False)
    gc.collect(), memwatch.reset_peaks()
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    optimizer.load_state_dict(checkpoint["optimizer"])
    expected = {"parameters": 2, "optimizer state": 4, "other": 2}
    assert kinds(device) == kinds(device, "peak") == expected
    copied = copy.deepcopy(optimizer)
    assert kinds(device)["optimizer state"] == 8 * len(copied.state)


@pytest.mark.parametrize("takes_a_step", [False, True])
def test_state_that_a_constructor_makes_is_state(device, takes_a_step):
    class Averaging(torch.optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {})
            self.state[weights[0]]["history"] = [block(4, device), block(4, device)]

        def step(self):
            pass

    weight = weight_on(device)
    optimizers = torch.optim.Adagrad([weight]), Averaging([weight])
    if takes_a_step:
        optimizers[1].step()
    assert kinds(device) == {"parameters": 2, "optimizer state": 10}


class Layer(nn.Module):
    def forward(self, source, cache=None):
        hidden = source.tanh()
        if cache is not None:
            cache[self] = torch.cat([cache.get(self, source[:0]), hidden])
        return hidden.tanh()


class Model(nn.ModuleList):
    def forward(self, source, cache=None):
        for layer in self:
            source = layer(source, cache)
        return source


def source_on(device):
    return block(2, device).view(torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_kv_cache_is_no_activation_and_what_passes_through_is(device, mode, tokens):
    model, source, cache = Model([Layer(), Layer()]), source_on(device), {}
    with mode():
        for _ in range(tokens):
            model(source, cache)
    assert kinds(device) == {"other": 2 + 4 * tokens}
    assert 2 <= kinds(device, "peak")["activations"] <= 6


def test_another_thread_sees_kept_results_as_such(device):
    model, source = Model([Layer()]), source_on(device)
    with torch.no_grad():
        results = [model(source) for _ in range(12)]
    assert on_a_thread(lambda: kinds(device)) == {"other": 2 + 2 * len(results)}


def test_results_that_a_thread_for_each_request_keeps_are_kept(device):
    model, source, results = Model([Layer()]), source_on(device), []
    for _ in range(12):
        results.append(on_a_thread(torch.no_grad()(lambda: model(source))))
        time.sleep(0.01)  # for the thread to be gone
    assert kinds(device) == {"other": 2 + 2 * len(results)}


def test_outputs_that_outlive_their_step_are_kept_and_this_steps_are_activations(device):
    weight, model, outputs = weight_on(device), Model([Layer()]), []
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    for _ in range(4):
        optimizer.step()
        output = model(weight)
        outputs.append(output.detach())
    assert kinds(device) == {"parameters": 2, "activations": 4, "other": 6}


@pytest.mark.parametrize("calls", [1, 5])
def test_detached_results_are_kept_though_an_older_graph_lives(device, calls):
    weight, model = weight_on(device), Model([Layer(), Layer()])
    output = model(weight)
    results = [model(weight).detach() for _ in range(calls)]
    assert kinds(device) == {"parameters": 2, "activations": 8, "other": 2 * len(results)}
    assert output.grad_fn is not None


def test_a_frozen_models_results_are_kept_until_the_same_line_trains_it(device):
    weight, model = weight_on(device), Model([Layer(), Layer()])
    for is_trained, expected in (False, {"other": 10}), (True, {"activations": 40}):
        results = [model(weight.requires_grad_(is_trained)) for _ in range(5)]
        assert on_a_thread(lambda: kinds(device)) == {"parameters": 2, **expected}
        del results


def test_what_a_frozen_layer_gives_to_a_trained_one_is_an_activation(device):
    weight, source, head = weight_on(device), source_on(device), nn.Identity()
    head.forward = weight.mul
    output = nn.Sequential(nn.Tanh(), head)(source).tanh()
    assert kinds(device) == {"parameters": 2, "other": 2, "activations": 2 * output.nbytes // MiB}


def test_an_unrolled_graph_stays_activations(device):
    state, cell = weight_on(device), nn.Tanh()
    for _ in range(10):
        state = cell(state)
    assert kinds(device) == {"parameters": 2, "activations": 20}


def test_what_a_custom_function_saves_stays_an_activation(device):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(context, source):
            context.save_for_backward(source.tanh())
            return source.tanh()

    layer = nn.Identity()
    layer.forward = Saving.apply
    weight = weight_on(device)
    outputs = [layer(weight) for _ in range(3)]
    assert kinds(device) == {"parameters": 2, "activations": 4 * len(outputs)}


def test_a_collection_within_a_free_leaves_no_block_in_the_profile(cuda):
    class Cycle:
        def __init__(self):
            self.tensor, self.own = block(1 / 8, cuda), self

        def __del__(self):
            block(1 / 4, cuda)

    def drop(depth, box):
        return drop(depth - 1, box) if depth else box.clear()

    torch.cuda.memory._record_memory_history(max_entries=10, stacks="python")
    for number in range(4000):
        Cycle()
        drop(number % 40, [block(2, cuda)])
    gc.collect()
    assert (torch.cuda.memory_allocated(), memwatch.profile(cuda).sites) == (0, ())


def test_threads_and_forks_draw_samples_of_their_own():
    def draws():
        before, kept = memwatch.profile("cpu"), []
        for line in range(30):
            kept += eval(compile("\n" * line + "[torch.empty(8192)]", "a.py", "eval"))
        lines = (memwatch.profile("cpu") - before).by("line")
        return repr(sorted(line for line in lines if line.startswith("a.py")))

    def on_a_new_thread():
        use_up_the_exact_blocks("cpu")
        seen.append(draws())

    seen = []
    for _ in range(2):
        (thread := threading.Thread(target=on_a_new_thread)).start(), thread.join()
    on_a_new_thread()
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writing, draws().encode()), os._exit(0)
    seen += draws(), os.read(reading, 9999).decode()
    os.waitpid(pid, 0)
    assert len(set(seen)) == 5
