"""What each profile mode adds to a step, against `off` in the same process.

A mode, unlike an allocator, can be switched between two steps. That resolves a few tenths of a
percent in seconds, where overhead.py needs many processes and minutes. It needs a GPU.
"""

import argparse
import os
import random
import tempfile
import time
from operator import truediv
from statistics import median

import steps
import torch
from comparison import duration, median_with_interval

import memwatch
from memwatch._runtime import counting
from memwatch._settings import PROFILE_MODES

MODES = {"off": "off", "off again, as a control": "off", "sampled": "sampled", "exact": "exact"}


def measure(step: steps.Step, seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in MODES}
    generator, end = random.Random(0), time.monotonic() + seconds
    while time.monotonic() < end:
        for name in generator.sample(list(MODES), len(MODES)):
            counting.library().start_profiling(PROFILE_MODES.index(MODES[name]), False)
            for _ in range(2):  # the first frees what the last mode had listed
                began = time.perf_counter()
                step()
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each step")
    parser.add_argument("--only", nargs="+", default=["resnet50", "gpt2", "decoding"])
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    with tempfile.TemporaryDirectory(dir="/dev/shm") as records:
        os.environ["MEMWATCH_DIR"] = records
        memwatch.enable()
        for workload in options.only:
            step = getattr(steps, workload)("cuda")
            for _ in range(60):  # past the blocks that are all exact
                step()
            times = measure(step, options.seconds)
            print(f"{workload}: {duration(median(times['off']))}, {len(times['off'])} turns each")
            for name, own in list(times.items())[1:]:
                spread = median_with_interval(list(map(truediv, own, times["off"])))
                print("  {:<26}{:.3f}x ({:.3f} to {:.3f})".format(name, *spread), flush=True)
        counting.library().stop_publishing()  # before its folder goes
