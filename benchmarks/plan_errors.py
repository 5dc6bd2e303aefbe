"""Holds `memwatch plan` to the real peaks of the jobs in plan_jobs.py.

    python benchmarks/plan_errors.py [--workers N] [--checks start_up,changes,...] [NAME...]

Each line is one prediction. Time a plan with one worker, since others would slow it down. The job's
own start-up lasts until its first step has ended. It and each plan start with nothing compiled.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import plan_jobs
import torch

MiB = 1 << 20
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["plan_jobs", "torch._dynamo", "torchvision", "transformers.trainer", "lightning"]
)


def train(arguments, pipe):
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    try:
        pipe.send(plan_jobs.run(arguments))
    except torch.OutOfMemoryError:
        pipe.send(None)
    except Exception as error:
        pipe.send(RuntimeError(f"{arguments}: {error!r}"))


class Checks:
    def __init__(self, name, slots):
        self.name, self.job, self.slots = name, plan_jobs.JOBS[name], slots
        self.peak = self.real_peak()
        self.command = [sys.executable, plan_jobs.__file__, name]

    def real_peak(self, *options, changes=()):
        """None if it runs out of memory."""
        options = [*options, *(word for change in changes for word in ("--change", change))]
        ours, theirs = FORKS.Pipe()
        with self.slots:
            process = FORKS.Process(
                target=train, args=([self.name, "--steps", "4", *map(str, options)], theirs)
            )
            process.start()
            theirs.close()
            outcome = ours.recv()
            process.join()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def timed(self, command):
        """Gives its output and its seconds."""
        with self.slots, tempfile.TemporaryDirectory() as cache:
            environ = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
            start = time.monotonic()
            done = subprocess.run(command, env=environ, capture_output=True, text=True)
            seconds = time.monotonic() - start
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout, seconds

    def start_up(self):
        _, seconds = self.timed([*self.command, "--steps", "1"])
        self.say("time", f"{seconds:.0f} s for the job's own start-up")

    def plan(self, *options, limit=None):
        command = [sys.executable, "-m", "memwatch", "plan", "--json", *map(str, options), "--"]
        command += self.command
        command += ["--limit", str(limit)] if limit and plan_jobs.IS_GPU else []
        output, seconds = self.timed(command)
        label = " ".join(map(str, options)) or f"{limit / self.peak:.0%} of its peak"
        self.say("time", f"{seconds:.0f} s for the plan for {label}")
        return json.loads(output)["options"]

    def say(self, label, text):
        print(f"{self.name:<10}{label:<44}{text}", flush=True)

    def compare(self, label, option, real):
        planned = option["peak_allocated_bytes"]
        error = f"{planned / real - 1:+.1%}" if planned and real else f"planned {planned}"
        self.say(label, f"{real / MiB:.0f} MiB, {error}" if real else f"ran out, {error}")

    def changes(self):
        """Under a limit of 3 times its peak, for which it also tries the largest batch."""
        limit = 3 * self.peak
        base, *others = self.plan(limit=limit)
        self.compare("as it is", base, self.peak)
        tasks = [lambda option=option: self.one_change(option) for option in others]
        most = base["largest_batch"]
        for batch in (most, int(1.07 * most) + 1, int(1.15 * most) + 1) if most else ():
            tasks.append(lambda batch=batch: self.one_batch(batch, most, limit))
        side_by_side(tasks)

    def one_change(self, option):
        self.compare(option["changes"][0], option, self.real_peak(changes=option["changes"]))

    def one_batch(self, batch, most, limit):
        fits = self.real_peak("--batch", batch, "--limit", limit) is not None
        self.say(f"largest batch {most}", f"{batch} {'fits' if fits else 'runs out'}")

    def sizes(self):
        def one_size(*size):
            self.compare(" ".join(map(str, size)), self.plan(*size)[0], self.real_peak(*size))

        tasks = [lambda: one_size("--batch", 4 * self.job.batch)]
        if self.job.length:
            tasks.append(lambda: one_size("--length", 4 * self.job.length))
        side_by_side(tasks)

    def limits(self):
        """Under limits where it cannot finish a step. The last option is applied, if it fits."""
        limit = int(self.peak * 0.45)
        options = self.plan(*(() if plan_jobs.IS_GPU else ("--gpu", limit)), limit=limit)
        self.compare("under 45% of its peak", options[0], self.peak)
        fitting = [option for option in options if option["fits"]]
        for option in fitting[-1:]:
            real = self.real_peak("--limit", limit, changes=option["changes"])
            self.compare("fits: " + " + ".join(option["changes"]), option, real)
        if not fitting:
            self.say("fits", "nothing")


def side_by_side(tasks):
    with ThreadPoolExecutor(len(tasks) or 1) as pool:
        for future in [pool.submit(task) for task in tasks]:
            if error := future.exception():
                print(f"FAILED: {error}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[*plan_jobs.JOBS])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--checks", default="start_up,changes,sizes,limits")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    slots = threading.Semaphore(options.workers)

    def check(name):
        checks = Checks(name, slots)
        side_by_side([getattr(checks, each) for each in options.checks.split(",")])

    side_by_side([lambda name=name: check(name) for name in options.names])


if __name__ == "__main__":
    main()
