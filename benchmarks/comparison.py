"""Times workloads under several environments, interleaved on one core, with the spread.

An allocator cannot be switched inside a process, two processes differ a little for no reason but
their memory layout, and a shared machine changes speed from one second to the next. So processes
come in sets, one of each variant. A set's members are forks of one process that has done the
imports, so they share its layout. They take short turns back to back, in random order, and each
turn is compared with the peer's turn beside it. A set gives the median of its ratios, and the
spread is taken over the sets.

Between its turns a process waits on other cores. It is not stopped, since all that its threads do
by the clock would then fall due in its few turns, and seem many times as frequent as it is.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from multiprocessing import Pipe
from operator import truediv
from pathlib import Path
from statistics import median, quantiles
from types import MappingProxyType
from typing import Any

Environment = Mapping[str, str]
Variants = Mapping[str, Environment]
Times = list[list[float]]  # seconds an operation, by set and by turn; a set may have no turns
_NONE: Mapping[str, Any] = MappingProxyType({})
_QUIET = {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"}
_FORKABLE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}  # or an import might start CUDA
_CORES = sorted(os.sched_getaffinity(0))
_CORES_FOR_WAITING = _CORES[: max(1, len(_CORES) // 2)]


def clean_environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith(("MEMWATCH", "PYTORCH_"))}


def median_with_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The median, and its 95% bootstrap interval."""
    generator = random.Random(0)
    draws = [median(generator.choices(values, k=len(values))) for _ in range(4000)]
    low, *_, high = quantiles(draws, n=40)
    return median(values), low, high


def ratio(times: Times, peer_times: Times) -> str:
    pairs = zip(times, peer_times, strict=True)
    by_set = [median(map(truediv, own, peers)) for own, peers in pairs if own]
    return "{:.3f}x ({:.3f} to {:.3f})".format(*median_with_interval(by_set))


def duration(seconds: float) -> str:
    if abs(seconds) < 1e-6:
        return f"{seconds * 1e9:.0f} ns"
    return f"{seconds * 1e6:.2f} us" if abs(seconds) < 1e-3 else f"{seconds * 1e3:.2f} ms"


class Worker:
    def __init__(self, variables: Environment) -> None:
        self.variables, self.is_another_tool = variables, "PEER" in variables
        self._connection, self.far_end = Pipe()

    @cached_property
    def pid(self) -> int:
        return int(self._connection.recv())

    def ask(self, workload: str, cores: Sequence[int] = _CORES[-1:]) -> None:
        self._pin(cores)
        self._connection.send(workload)

    def answer(self) -> float:
        try:
            seconds = float(self._connection.recv())
        except EOFError:
            raise SystemExit(f"The process with {self.variables} has ended.") from None
        self._pin(_CORES_FOR_WAITING)
        return seconds

    def _pin(self, cores: Sequence[int]) -> None:
        for thread in os.listdir(f"/proc/{self.pid}/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    def samples_its_heap(self) -> bool:
        with suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            names = Path(f"/proc/{self.pid}/task").glob("*/comm")
            return any(name.read_text() == "memwatch-heap\n" for name in names)
        return True

    def host_bytes(self) -> int:
        resident_pages = Path(f"/proc/{self.pid}/statm").read_text().split()[1]
        return int(resident_pages) * os.sysconf("SC_PAGE_SIZE")


Sets = list[dict[str, Worker]]


@contextmanager
def _forked(workers: Collection[Worker], common: Environment) -> Iterator[None]:
    variables = {worker.far_end.fileno(): {**worker.variables} for worker in workers}
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("workloads.py"), json.dumps(variables)],
        env={**clean_environment(), **_QUIET, **_FORKABLE, **common},
        pass_fds=[*variables],
        start_new_session=True,
    ) as parent:
        for worker in workers:
            worker.far_end.close()
        try:
            yield
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


@contextmanager
def started(
    variants: Variants,
    count: int,
    costly: Variants = _NONE,
    costly_count: int = 0,
    common: Environment = _NONE,
) -> Iterator[Sets]:
    """`count` sets of processes. Variants whose cost is plain to see are in the first few only."""
    wanted = [{**variants, **(costly if number < costly_count else {})} for number in range(count)]
    sets = [{name: Worker(variables) for name, variables in each.items()} for each in wanted]
    with ExitStack() as stack:
        for members in sets:
            stack.enter_context(_forked(members.values(), common))
        yield sets


def warm_up(sets: Sets, workload: str) -> None:
    """All at once and on every core."""
    workers = [worker for members in sets for worker in members.values()]
    for worker in workers:
        worker.ask(workload, _CORES)
    for worker in workers:
        worker.answer()


def wait_until_steady(sets: Sets) -> None:
    """memwatch samples a process's heap for a while after it has grown, as by loading kernels."""
    start = time.monotonic()
    while any(worker.samples_its_heap() for members in sets for worker in members.values()):
        time.sleep(0.5)
    if (seconds := time.monotonic() - start) > 1:
        print(f"(waited {seconds:.0f} s for the heap's sampler to stop)", flush=True)


def measure(sets: Sets, workload: str, seconds: float, cores: int = 1) -> dict[str, Times]:
    """Takes turns for about that long. The other tools are slow, and stop after a fifth."""
    warm_up(sets, workload)
    wait_until_steady(sets)
    times: dict[str, Times] = {name: [[] for _ in sets] for name in sets[0]}
    generator, start, spent = random.Random(0), time.monotonic(), 0.0
    while spent < seconds:
        for number, members in enumerate(sets):
            for name in generator.sample(list(members), len(members)):
                if spent < seconds / 5 or not members[name].is_another_tool:
                    members[name].ask(workload, _CORES[-cores:])
                    times[name][number].append(members[name].answer())
        spent = time.monotonic() - start
    return times


def show(title: str, times: Mapping[str, Times]) -> None:
    """Each variant's ratio to the first."""
    peer = next(iter(times.values()))
    print(f"{title}: {len(peer)} sets, {len(peer[0])} turns each")
    for name, own in times.items():
        typical = duration(median(median(turns) for turns in own if turns))
        print(f"  {name:<28}{typical:>10}  {'' if own is peer else ratio(own, peer)}", flush=True)


def compare(sets: Sets, workload: str, seconds: float) -> None:
    show(workload, measure(sets, workload, seconds))
