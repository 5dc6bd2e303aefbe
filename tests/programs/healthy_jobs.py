"""Jobs with no fault, each of which needs more than its 2 GiB. The argument names one."""

import collections
import contextlib
import copy
import functools
import sys

import torch
from torch import nn

JOBS = {}


def job(words):
    """`words` are some that its report should have."""
    return lambda function: JOBS.setdefault(function.__name__, (function, words))


def network(width=1024, depth=8):
    layers = (each for _ in range(depth) for each in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(*layers).cuda()


def batch(rows, width=1024):
    return torch.randn(rows, width, device="cuda")


@job("smaller batch")
def gradient_accumulation():
    model = network(4096, 8)  # the second microbatch has gradients beside it, and does not fit
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(8):
        model(batch(7168, 4096)).mean().backward()
        if number % 4 == 3:
            optimizer.step(), optimizer.zero_grad()


class Decoder(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.keys = network(1024, 4), []
        for _ in range(layers):
            self.keys.append(torch.zeros(16, 1024, 1024, device="cuda"))

    def forward(self, tokens):
        return self.layers(tokens)


@job("model.keys[*]")
def a_fixed_kv_cache_and_a_long_prompt():
    model = Decoder(26).eval()
    with torch.no_grad():
        model(batch(40_000))


@job("self.keys[*]")
def a_fixed_kv_cache_that_does_not_fit():
    Decoder(40)


@job("average")
def a_moving_average_that_is_written_through_data():
    model = network(4096, 6)
    average = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in (5120, 5120, 5120, 5120, 10_240):
        model(batch(rows, 4096)).mean().backward()
        optimizer.step(), optimizer.zero_grad(set_to_none=False)
        for name, parameter in model.named_parameters():
            average[name].data.lerp_(parameter.data, 0.01)


@job("smaller batch")
def a_generator_whose_critic_takes_two_steps():
    generator, critic = network(), network()
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    fake = generator(batch(22_000))
    for _ in range(2):
        critic(fake.detach()).mean().backward(), optimizer.step()
    (critic(fake).mean() + critic(fake * 2).mean()).backward()


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network(1024, 24)

    def forward(self, tensor):
        skips = [tensor]
        for layer in self.layers:
            skips.append(layer(skips[-1]))
        return sum(skips)


@job("skips[*]")
def skip_connections_with_no_grad():
    with torch.no_grad():
        Skipping()(batch(30_000))


@job("smaller batch")
def a_full_replay_buffer_and_one_huge_batch():
    model, replay = network(), collections.deque(maxlen=20)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in [64] * 100 + [100_000]:
        replay.append(batch(5000))
        model(batch(rows)).mean().backward(), optimizer.step(), optimizer.zero_grad()


@job("models[*]")
def an_ensemble_that_is_warmed_up_as_it_loads():
    models = []
    with torch.no_grad():
        for _ in range(3):
            models.append(network(4096, 8).eval())
            models[-1](batch(8, 4096))
        rows = batch(14_000, 4096)
        sum(model(rows) for model in models)


@job("outputs[*]")
def a_long_sequence_under_func_grad():
    cell = network(1024, 1)

    def loss_of(scale):
        outputs = [batch(8000) * scale]
        for _ in range(200):
            outputs.append(cell(outputs[-1]))
        return torch.stack(outputs).sum()

    torch.func.grad(loss_of)(torch.ones(1, device="cuda"))


@job("average")
def a_moving_average_of_the_model():
    model = network(4096, 6)
    average, optimizer = (
        copy.deepcopy(model).requires_grad_(False),
        torch.optim.SGD(model.parameters(), lr=0.1),
    )
    for rows in (5120, 5120, 5120, 5120, 10_240):
        model(batch(rows, 4096)).mean().backward()
        optimizer.step(), optimizer.zero_grad(set_to_none=False)
        for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(parameter.data, 0.01)


@job("shadow")
def a_moving_average_in_a_dict():
    model = network(4096, 6)
    shadow = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in (5120, 5120, 5120, 5120, 10_240):
        model(batch(rows, 4096)).mean().backward()
        optimizer.step(), optimizer.zero_grad(set_to_none=False)
        for name, value in model.state_dict().items():
            shadow[name].lerp_(value, 0.01)


@job("each microbatch")
def a_pipelines_microbatches():
    stages = network(depth=3), network(depth=3)
    losses = []
    for _ in range(32):
        losses.append(stages[1](stages[0](batch(4096))).mean())
    for loss in losses:
        loss.backward()


@job("smaller batch")
def a_recurrent_network_on_a_long_sequence():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = network(depth=1)

        def forward(self, hidden, length):
            outputs = []
            for _ in range(length):
                hidden = self.cell(hidden)
                outputs.append(hidden)
            return outputs[-1]

    Recurrent()(batch(4096), 500).mean().backward()


@job("smaller batch")
def a_teacher_and_a_student():
    teacher, student = network(4096, 6).eval(), network(4096, 6)
    inputs = batch(16_384, 4096)
    with torch.no_grad():
        wanted = teacher(inputs)
    (student(inputs) - wanted).square().mean().backward()


@job("smaller batch")
def two_views_of_each_sample():
    model = network()
    first = model(batch(40_000))
    second = model(batch(40_000))
    (first * second).mean().backward()


@job("smaller batch")
def a_generator_and_a_critic():
    generator, critic = network(), network()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (generator, critic)]
    fakes = generator(batch(32_768))
    critic(fakes.detach()[:64]).mean().backward()
    optimizers[1].step()
    critic(fakes).mean().backward()
    optimizers[0].step()


def trained(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(batch(8)).mean().backward(), optimizer.step(), optimizer.zero_grad()
    return model


def learn(terms):
    sum(terms).backward()


@job("each microbatch")
def losses_that_are_gathered_for_a_helper():
    model = trained(network(depth=3))
    losses = []
    for _ in range(64):
        losses.append(model(batch(4096)).mean())
    learn(losses)


def gathered(model, losses):
    for _ in range(64):
        losses.append(model(batch(4096)).mean())
    return losses


class Scaler:
    def __call__(self, optimizer, terms):
        (1024 * sum(terms)).backward()
        optimizer.step()


@job("each microbatch")
def losses_for_a_callable_object():
    model, scaler = network(depth=3), Scaler()
    optimizer = torch.optim.SGD(model.parameters())
    scaler(optimizer, gathered(model, []))


@job("each microbatch")
def losses_for_a_partial_in_a_table():
    model, losses = network(depth=3), []
    hooks = {"end": functools.partial(Scaler(), torch.optim.SGD(model.parameters()))}
    for _ in range(64):
        losses.append(model(batch(4096)).mean())
    hooks["end"](losses)


@job("each microbatch")
def losses_whose_backward_ends_a_with_block():
    @contextlib.contextmanager
    def update(optimizer):
        terms = []
        yield terms
        sum(terms).backward()
        optimizer.step()

    model = network(depth=3)
    with update(torch.optim.SGD(model.parameters())) as losses:
        for _ in range(64):
            losses.append(model(batch(4096)).mean())


@job("KV cache")
def a_kv_cache_that_grows_between_the_layers():
    model, hidden = trained(network(depth=6)).eval(), batch(2048)
    past = [hidden[:0] for _ in model[::2]]
    with torch.no_grad():
        for _ in range(1024):
            for number, layer in enumerate(model[::2]):
                hidden = layer(hidden)
                past[number] = torch.cat([past[number], hidden])


@job("checkpointing")
def an_input_that_is_optimized_through_a_frozen_model():
    model, image = network(depth=3).eval().requires_grad_(False), batch(4096).requires_grad_()
    optimizer, state = torch.optim.SGD([image]), image
    for _ in range(200):
        state = state - model(state)
    state.mean().backward()
    optimizer.step()


@job("unrolled RNN")
def an_rnn_that_keeps_each_output():
    cell, outputs = trained(network(depth=2)), [batch(4096)]
    for _ in range(200):
        outputs.append(cell(outputs[-1]))
    torch.stack(outputs).mean().backward()


@job("each microbatch")
def losses_whose_backward_is_further_up_in_the_loop():
    model, losses = network(depth=3), []
    for number in range(200):
        if number % 64 == 63:
            torch.stack(losses).sum().backward()
            losses = []
        losses.append(model(batch(4096)).mean())


@job("cache[*]")
def a_fixed_cache_that_a_function_fills():
    cache = []
    for _ in range(40):
        cache.append((batch(8192), batch(8192) * 0.02))


@job("smaller batch")
def an_unrolled_network_after_training():
    cell = trained(network(depth=1))
    hidden, loss = batch(4096), 0
    for _ in range(500):
        hidden = cell(hidden)
        loss = loss + hidden.mean()
    learn([loss])


@job("smaller batch")
def batches_that_are_sorted_by_length():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in range(30_000, 90_000, 4000):
        inputs = batch(rows)
        output = model(inputs)
        output.mean().backward(), optimizer.step(), optimizer.zero_grad()


@job("A smaller batch cannot help")
def weights_alone():
    network(4096, 40)


@job("optimizer state")
def an_optimizers_state():
    model = network(4096, 10)
    model(batch(8, 4096)).mean().backward()
    torch.optim.Adam(model.parameters()).step()


if __name__ == "__main__":
    torch.cuda.set_per_process_memory_fraction((2 << 30) / torch.cuda.mem_get_info()[1])
    JOBS[sys.argv[1]][0]()
