"""Twelve public reports of running out of GPU memory, each restated as a small job.

    python reported_ooms.py NAME            dies of the out-of-memory error
    python reported_ooms.py NAME --fixed    applies the thread's cure and exits 0

The jobs were written without sight of the diagnosis that they test. Causes, verdicts and patterns
are model-labelled, from excerpts of the threads. Match `where` and `cure` ignoring case. Jobs have
numbers for names because a report prints function names, which must not earn it a match.
"""

import argparse
import code
import collections
import functools
import multiprocessing
import os
import random
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

MIB, GIB = 1 << 20, 1 << 30


class Case(NamedTuple):
    job: Callable[[bool], None]  # takes whether to apply the cure
    source: str
    cause: str
    verdicts: tuple[str, ...]  # every verdict that would be fair
    where: str
    cure: str
    whole_gpu: bool = False  # sizes itself from the GPU's free memory, so must run alone
    needs_gpu: bool = False  # one form or both cannot run on the stand-in runtime


CASES: dict[str, Case] = {}


def case(**labels):
    def add(job):
        @functools.wraps(job)
        def start(fixed):
            random.seed(0)
            torch.manual_seed(0)
            if not labels.get("whole_gpu"):
                torch.cuda.set_per_process_memory_fraction(2 * GIB / torch.cuda.mem_get_info()[1])
            job(fixed)

        CASES[job.__name__] = Case(start, **labels)
        return job

    return add


def noise(*shape):
    return torch.randn(*shape, device="cuda")


def dense(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, device="cuda")


def tower(width, height):
    return nn.Sequential(*(nn.Sequential(dense(width, width), nn.Tanh()) for _ in range(height)))


def blank_tensors(size):
    """Stands for a model that fills most of a GPU, with no kernel to wait for."""
    return [torch.empty(64 * MIB, dtype=torch.uint8, device="cuda") for _ in range(size >> 26)]


@case(
    source="pytorch/pytorch#2198, sgadgil6/cnslab_fmri#4",
    cause="A recurrent state is never detached, so with retain_graph it holds every step's graph.",
    verdicts=("leak",),
    where=r"\.carry\b|retain_graph",
    cure=r"detach|truncated (BPTT|backprop)",
)
def job_01(fixed):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.mix = dense(64, 1024), dense(1024, 1024)
            self.carry = torch.zeros(2048, 1024, device="cuda")

        def forward(self, window):
            for column in window:
                self.carry = torch.tanh(self.read(column) + self.mix(self.carry))
            return self.carry.mean(1)

    reader = Reader()
    for _ in range(80):  # 48 MiB a window
        if fixed:
            reader.carry = reader.carry.detach()
        loss = functional.mse_loss(reader(noise(6, 2048, 64)), noise(2048))
        reader.zero_grad()
        loss.backward(retain_graph=not fixed)
        for weight in reader.parameters():
            weight.data.sub_(weight.grad, alpha=1e-3)  # as of old: autograd sees no change


@case(
    source="pmj110119/RenderOcc#16",
    cause="An lru_cache keyed by a shape that changes every step keeps each step's index tensors.",
    verdicts=("leak",),
    where=r"lru_cache|functools|\bsample_ids\b",
    cure=r"maxsize|cache_clear|evict|(remove|drop|bound|limit|clear|shrink)\b.{0,40}(?<!_)cache",
)
def job_02(fixed):
    def sample_ids(rays, depth):
        ray = torch.arange(rays, device="cuda").repeat_interleave(depth, output_size=rays * depth)
        return ray, torch.arange(depth, device="cuda").repeat(rays)

    lookup = sample_ids if fixed else functools.lru_cache(maxsize=32)(sample_ids)
    profile = nn.Parameter(noise(400))
    optimizer = torch.optim.SGD([profile], lr=0.1)
    for visible in random.sample(range(17000, 19000), 48):  # about 110 MiB for each
        ray, along = lookup(visible, 400)
        shade = torch.zeros(visible, device="cuda").index_add(0, ray, profile.gather(0, along))
        optimizer.zero_grad()
        shade.abs().mean().backward()
        optimizer.step()


@case(
    source="ipython/ipython#11572, pytorch/pytorch#37726",
    cause="A console keeps its last error's traceback, and so the failed call's model and tensors.",
    verdicts=("leak",),
    where=r"last_(traceback|value|exc)|traceback|exception",
    cure=r"clear_frames|tb_next|restart|sys\.last_\w+ ?= ?None"
    r"|(clear|drop|del|delete|reset|release)\b.{0,50}(traceback|exception|sys\.last_)",
)
def job_03(fixed):
    def experiment(settings):
        network = tower(2048, 18)  # 288 MiB, and 864 MiB for a pass
        penalty = network(noise(6144, 2048)).mean()
        (penalty * settings["scale"]).backward()

    console = code.InteractiveInterpreter({"experiment": experiment})
    console.runsource("experiment({'scael': 0.5})")  # prints a KeyError and goes on
    if fixed:
        sys.last_traceback.tb_next = None
    experiment({"scale": 0.5})


@case(
    source="huggingface/accelerate#89",
    cause="A helper shared by all trials lists each optimizer it prepared, and so each old model.",
    verdicts=("leak",),
    where=r"\.prepared\b|(old|earlier|previous) (model|optimizer)s?",
    cure=r"free_memory|stop (collecting|keeping|appending)"
    r"|\b(clear|del|delete|drop|release|remove|empty)\b.{0,60}(prepared|optimizer|model|list|old)",
)
def job_04(fixed):
    class Harness:
        def __init__(self):
            self.prepared = []

        def prepare(self, optimizer):
            self.prepared.append(optimizer)
            return optimizer

    def trial(rate):
        network = tower(2048, 7)  # 112 MiB, and three times as much to train it
        optimizer = harness.prepare(torch.optim.AdamW(network.parameters(), lr=rate))
        for _ in range(6):
            optimizer.zero_grad()
            network(noise(128, 2048)).abs().mean().backward()
            optimizer.step()

    harness = Harness()
    for power in range(8):
        trial(0.01 / 3**power)
        if fixed:
            harness.prepared.clear()


@case(
    source="ecmwf/anemoi-core#134",
    cause="Under no_grad, autocast keeps a 16-bit copy of every weight until its block ends.",
    verdicts=("leak", "too large"),
    where=r"autocast",
    cure=r"cache_enabled|clear_autocast_cache|requires_grad|\.half\(|\.bfloat16\("
    r"|(cast|convert|load|keep|store)\b.{0,30}(model|weights).{0,30}(16|half)",
    needs_gpu=True,
)
def job_05(fixed):
    forecaster = tower(4096, 26).eval()  # 1664 MiB, and half as much again in 16 bits
    weather = noise(64, 4096)
    with torch.no_grad(), torch.autocast("cuda", torch.float16, cache_enabled=not fixed):
        for _ in range(4):
            weather = forecaster(weather)


@case(
    source="pytorch/tutorials#1620",
    cause="An agent keeps every small transition on the GPU, in a deque too long to fit there.",
    verdicts=("leak", "too large"),
    where=r"\.episodes\b",
    cure=r"\bcpu\b|host memory|maxlen|(bound|limit|cap|shorten|shrink)\b.{0,40}(deque|episodes)",
)
def job_06(fixed):
    class Agent:
        def __init__(self):
            self.critic = dense(2 * 84 * 84, 6)
            self.optimizer = torch.optim.RMSprop(self.critic.parameters())
            self.episodes = collections.deque(maxlen=100_000)

        def observe(self, screen, reward):
            self.episodes.append((screen if fixed else screen.cuda(non_blocking=True), reward))

        def learn(self):
            screens, rewards = zip(*random.sample(self.episodes, 32), strict=True)
            values = self.critic(torch.stack(screens).cuda().flatten(1)).amax(1)
            self.optimizer.zero_grad()
            functional.smooth_l1_loss(values, torch.tensor(rewards).cuda()).backward()
            self.optimizer.step()

    agent, game = Agent(), torch.rand(100, 2, 84, 84).unbind()
    for tick in range(1, 55_000):  # 55 KiB each: about 36,000 fit
        agent.observe(random.choice(game), random.random())
        if tick % 250 == 0:
            agent.learn()


@case(
    source="lyuwenyu/RT-DETR#680",
    cause="MultiheadAttention's default need_weights=True builds a full matrix that nobody reads.",
    verdicts=("too large",),
    where=r"attention (matri|score|weight|map)|attn_output_weights|4800\W{1,3}4800|quadratic",
    cure=r"need_weights|scaled_dot_product|\bsdpa\b|flash|(fused|efficient) attention",
    needs_gpu=True,
)
def job_07(fixed):
    mixer = nn.MultiheadAttention(256, 8, batch_first=True, device="cuda")
    optimizer = torch.optim.AdamW(mixer.parameters())
    options = {"need_weights": False} if fixed else {}
    for _ in range(3):
        patches = noise(2, 4800, 256)
        mixed, _ = mixer(patches, patches, patches, **options)  # 1406 MiB, twice
        optimizer.zero_grad()
        functional.mse_loss(mixed, patches).backward()
        optimizer.step()


@case(
    source="EvolvingLMMs-Lab/LongVA#19, huggingface/trl#5575",
    cause="Training holds several tokens-by-vocabulary tensors at once, which dwarf the model.",
    verdicts=("too large",),
    where=r"logits|vocabulary|151,?936|cross.?entropy|log_softmax",
    cure=r"chunk|liger|(fused|cut).{0,20}(cross.?entropy|loss)|loss.{0,30}(slices|pieces)",
)
def job_08(fixed):
    embed = nn.Embedding(151936, 128, device="cuda")
    body, head = tower(128, 4), dense(128, 151936)
    optimizer = torch.optim.SGD(nn.ModuleList([embed, body, head]).parameters(), lr=0.01)
    for _ in range(3):
        text = torch.randint(151936, (1281,), device="cuda")
        optimizer.zero_grad()
        states = body(embed(text[:-1]))
        if fixed:
            cut = states.detach().requires_grad_()
            for part, wanted in zip(cut.split(128), text[1:].split(128), strict=True):
                (functional.cross_entropy(head(part), wanted) / 10).backward()
            states.backward(cut.grad)
        else:
            functional.cross_entropy(head(states), text[1:]).backward()  # 742 MiB, three times
        optimizer.step()


@case(
    source="vllm-project/vllm#52951",
    cause="Each transfer takes a new stream, and no other stream can use the buffer that it frees.",
    verdicts=("fragmentation",),
    where=r"\bstreams?\b",
    cure=r"(reuse|re-use|one|single|same|fewer)\b.{0,30}streams?|expandable_segments|max_split",
)
def job_09(fixed):
    # The thread does not say why the allocator failed to release the idle buffers. Here it is
    # because a small result lives on inside each of them.
    def transfer(lane):
        lane.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(lane):
            packed = torch.zeros(96 * MIB, device="cuda")  # 384 MiB
            gain = packed[:1].clone()
            del packed
            adapter = gain.expand(MIB).clone()
        lane.synchronize()
        return adapter

    lane = torch.cuda.Stream() if fixed else None
    adapters = []
    for _ in range(12):
        adapters.append(transfer(lane or torch.cuda.Stream()))


@case(
    source="roboflow/rf-detr#1490",
    cause="Each input size is captured as a CUDA graph with a private pool, where one would do.",
    verdicts=("graph pools",),
    where=r"CUDA ?graphs?|graph pools?|private pools?",
    cure=r"graph_pool_handle|pool ?=|shar\w+.{0,30}pool|(one|single|same) (memory |graph )?pool",
)
def job_10(fixed):
    detector = tower(512, 3).requires_grad_(False)
    canvas = noise(256 * 256, 512)
    detector(canvas[:64])
    common = torch.cuda.graph_pool_handle() if fixed else None
    by_side = {}
    for side in range(256, 208, -4):  # three tensors of 88 to 128 MiB for each
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording, pool=common):
            answer = detector(canvas[: side * side]).amax(1)
        by_side[side] = recording, answer
    for recording, _ in by_side.values():
        recording.replay()


@case(
    source="google/brax#489, lucidrains/jax2torch#2",
    cause="JAX takes three quarters of the GPU at its first operation, and leaves torch the rest.",
    verdicts=("outside torch",),
    where=r"\bjax|\bxla",
    cure=r"XLA_(PYTHON_)?CLIENT_(PREALLOCATE|MEM_FRACTION|ALLOCATOR)",
    whole_gpu=True,
    needs_gpu=True,
)
def job_11(fixed):
    wanted = torch.cuda.mem_get_info()[0] // 2
    for name in [name for name in os.environ if name.startswith("XLA_") and "CLIENT_" in name]:
        del os.environ[name]
    if fixed:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    positions = jax.device_put(torch.rand(4096, 3).numpy(), jax.devices("gpu")[0])
    positions.block_until_ready()
    policy = blank_tensors(wanted)
    policy[0].zero_()


def job_12_child(path, fixed, pipe):
    saved = torch.load(path, map_location="cpu" if fixed else None)
    pipe.send(len(saved))
    pipe.poll(60)  # stays until the parent ends


@case(
    source="pytorch/examples#1078, open-mmlab/mmengine#665",
    cause="With no map_location, every other rank loads the checkpoint onto the first rank's GPU.",
    verdicts=("neighbour",),
    where=r"\branks? [1-3]\b|other ranks|same job|child(ren)?\b|sibling",
    cure=r"map_location|set_device|CUDA_VISIBLE_DEVICES",
    whole_gpu=True,
    needs_gpu=True,
)
def job_12(fixed):
    # With one GPU to run on, the other ranks do nothing but load.
    os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", RANK="0", LOCAL_RANK="0")
    weights = blank_tensors(384 * MIB)
    wanted = torch.cuda.mem_get_info()[0] - 512 * MIB
    spawn, pipes = multiprocessing.get_context("spawn"), []
    with tempfile.NamedTemporaryFile() as file:
        torch.save(weights, file.name)
        for number in "123":
            os.environ.update(RANK=number, LOCAL_RANK=number)
            ours, theirs = spawn.Pipe()
            spawn.Process(target=job_12_child, args=(file.name, fixed, theirs), daemon=True).start()
            theirs.close()
            pipes.append(ours)
        os.environ.update(RANK="0", LOCAL_RANK="0")
        for pipe in pipes:
            pipe.recv()
    weights += blank_tensors(wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=CASES)
    parser.add_argument("--fixed", action="store_true")
    options = parser.parse_args()
    CASES[options.name].job(options.fixed)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
