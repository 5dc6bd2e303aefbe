"""Forks one set of comparison.py. Each fork answers a workload's name with an operation's seconds.

The argument is JSON, with each fork's variables by the descriptor of its connection.
"""

import ctypes
import functools
import gc
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

import peers
import steps
import torch

import memwatch

Timer = Callable[[], float]

DEVICE = os.environ.get("DEVICE", "cuda")
_kept: list[object] = []


def _is_watched() -> bool:
    return "MEMWATCH" in os.environ


def _batch(operation: Callable[[], object], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        operation()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def _fastest(operation: Callable[[], object], calls: int, batches: int = 3) -> Timer:
    """The first batch after a turn's start finds the CPU's caches cold."""
    return lambda: min(_batch(operation, calls) for _ in range(batches))


def _mean(step: steps.Step, calls: int) -> Timer:
    """Over a run that is long enough to take in the turns of memwatch's own threads."""

    def whole_step() -> None:
        step()
        peers.end_step()

    def run() -> float:
        is_slow = DEVICE == "cpu" or peers.peer() == "memtracker"
        # From one line, as in a job's loop, or the first step would warm other sites' caches.
        return [_batch(whole_step, count) for count in (1, 1 if is_slow else calls)][-1]

    return run


def _pair(threads: int) -> Timer:
    torch.empty(1, device="cuda")
    seconds_a_pair = ctypes.CDLL(os.environ["PAIR_LIBRARY"]).seconds_a_pair
    seconds_a_pair.restype = ctypes.c_double
    return lambda: float(seconds_a_pair(threads, 4000))


def pair() -> Timer:
    return _pair(1)


def pair_8_threads() -> Timer:
    return _pair(8)


def _empty(size: int, calls: int) -> Timer:
    device = torch.device(DEVICE)
    return _fastest(lambda: torch.empty(size, device=device), calls)


def empty() -> Timer:
    return _empty(1024, calls=300)


def empty_4_kib_uncached() -> Timer:
    """The driver's fastest case: it serves the block from a page that it has mapped already."""
    _kept.append(torch.empty(1024, device="cuda"))
    return _empty(1024, calls=100)


def empty_64_mib_uncached() -> Timer:
    return _empty(16 << 20, calls=3)


def resnet50_step() -> Timer:
    return _mean(steps.resnet50(DEVICE), calls=7)


def gpt2_step() -> Timer:
    return _mean(steps.gpt2(DEVICE), calls=5)


def decoding() -> Timer:
    return _mean(steps.decoding(DEVICE), calls=16)


def varying_shapes() -> Timer:
    return _mean(steps.varying_shapes(DEVICE), calls=5)


def gpu_bound_step() -> Timer:
    """Its cache is emptied after each turn, or the processes would not all fit on one GPU."""
    timer = _mean(steps.gpu_bound(DEVICE), calls=4)

    def run() -> float:
        seconds = timer()
        torch.cuda.empty_cache()
        return seconds

    return run


def graph_cycle() -> Timer:
    source = torch.ones(1 << 20, device="cuda")
    torch.cuda.set_stream(torch.cuda.Stream())

    def cycle() -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        source.mul(2)
        graph.capture_end()
        graph.replay()
        graph.reset()
        if not _is_watched():
            torch.cuda.empty_cache()

    return lambda: _batch(cycle, calls=20)


def read_figures() -> Timer:
    """snapshot() where memwatch is on, and torch's memory_allocated() where it is not."""
    torch.empty(1, device="cuda")
    if not _is_watched():
        return _fastest(torch.cuda.memory_allocated, calls=5)
    return _fastest(memwatch.snapshot, calls=200)


def a_million_live_tensors() -> Timer:
    """This and the next change the process for the workloads that follow."""
    _kept.append([torch.empty(1, device="cuda").untyped_storage() for _ in range(1_000_000)])
    gc.freeze()
    return empty()


def ten_thousand_graph_pools() -> Timer:
    _kept.clear()
    torch.cuda.empty_cache()
    twenty_cycles = graph_cycle()
    for _ in range(500):
        twenty_cycles()
    torch.cuda.set_stream(torch.cuda.default_stream())
    return empty()


def _leave_the_first_blocks_behind() -> None:
    """memwatch samples none of a thread's first 16,384, and a real job is soon past those."""
    weight = torch.ones(1, device=DEVICE, requires_grad=True)
    for _ in range(170):
        functools.reduce(torch.mul, [2] * 100, weight).backward()


def _serve(connection: Connection) -> NoReturn:
    connection.send(os.getpid())
    if _is_watched():
        memwatch.enable()
    peers.install()
    _leave_the_first_blocks_behind()
    name, timer = "", None
    while True:
        wanted = connection.recv()
        if timer is None or wanted != name:
            name, timer = wanted, None
            gc.collect()
            torch.cuda.empty_cache()
            timer = globals()[name]()
            torch.cuda.empty_cache()  # of what building a model left, since all share one GPU
        with peers.watching():
            seconds = timer()
        if _is_watched() and not memwatch.snapshot(DEVICE).allocations:
            raise SystemExit("The shim is not counting, so there is nothing to measure.")
        connection.send(seconds)


if __name__ == "__main__":
    members = {int(descriptor): own for descriptor, own in json.loads(sys.argv[1]).items()}
    while members:
        descriptor, variables = members.popitem()
        if os.fork() == 0:
            for others in members:
                os.close(others)
            os.environ.update(variables)
            _serve(Connection(descriptor))
        os.close(descriptor)
    signal.pause()
