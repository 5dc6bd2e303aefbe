"""What a callback's work adds to a step, if every step is logged. The loggers' own is left out.

Turns with and without it come in random order within one process, which counts throughout.
"""

import argparse
import os
import random
import time
from operator import truediv
from statistics import median

import steps
import torch
from comparison import duration, median_with_interval

from memwatch.integrations._meter import Meter

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each step")
    parser.add_argument("--only", nargs="+", default=["resnet50", "gpt2"])
    parser.add_argument("--device", type=torch.device, default="cuda")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    for workload in options.only:
        step, meter = getattr(steps, workload)(str(options.device)), Meter(options.device)
        times: dict[str, list[float]] = {"plain": [], "plain again": [], "logged": []}
        shares = []
        generator, end = random.Random(0), time.monotonic() + options.seconds
        while time.monotonic() < end:
            for name in generator.sample(list(times), len(times)):
                began = time.perf_counter()
                step()
                if name == "logged":
                    launched = time.perf_counter()
                    meter.next_interval(0)
                    shares.append(100 * (time.perf_counter() - launched) / (launched - began))
                torch.get_device_module(options.device).synchronize()
                times[name].append(time.perf_counter() - began)
        print(f"{workload}: {duration(median(times['plain']))}, {len(times['plain'])} turns each")
        for name, own in list(times.items())[1:]:
            spread = median_with_interval(list(map(truediv, own, times["plain"])))
            print("  {:<14}{:.3f}x ({:.3f} to {:.3f})".format(name, *spread), flush=True)
        spread = median_with_interval(shares)
        print("  by itself     {:.2f}% ({:.2f} to {:.2f}) of the step".format(*spread), flush=True)
