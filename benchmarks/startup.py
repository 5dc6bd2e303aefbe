"""What memwatch adds to the start of Python, and of a job. Needs no GPU, but uses one if it can."""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from comparison import Environment, clean_environment, duration, median_with_interval

Run = Callable[[], float]

# Up to its first tensor. Its parent gives the time, so that Python's own start counts.
TIMED_JOB = """
import os, sys, time, torch
torch.empty(1, device="cuda" if torch.cuda.is_available() else "cpu")
print(time.monotonic() - float(sys.argv[1]), flush=True)
os._exit(0)
"""

TIMED_START = """
import os, time, torch
torch.__spec__._initializing = True  # as the hook finds it, with no models to search for
started = time.perf_counter()
import memwatch._hook
memwatch.enable()
print(time.perf_counter() - started, flush=True)
os._exit(0)
"""


def report(title: str, plain: Run, changed: Run, pairs: int) -> None:
    """Each pair runs back to back on one core, in alternating order, a few cores at a time."""
    cores = sorted(os.sched_getaffinity(0))[::-2]

    def on_core(core: int) -> list[tuple[float, float]]:
        os.sched_setaffinity(0, {core})  # of this thread, and so of what it starts
        plain(), changed()
        return [
            (plain(), changed()) if turn % 2 else (changed(), plain())[::-1]
            for turn in range(-(-pairs // len(cores)))
        ]

    with ThreadPoolExecutor(len(cores)) as pool:
        times = [pair for pairs_of_core in pool.map(on_core, cores) for pair in pairs_of_core]
    added, low, high = (s * 1e3 for s in median_with_interval([b - a for a, b in times]))
    base = median(a for a, _ in times)
    onto = f" on {duration(base)}" if base else ""
    print(f"{title}: {added:+.2f} ms ({low:+.2f} to {high:+.2f}){onto}", flush=True)


def bare_start(folder: Path, *, with_hook: bool, **variables: str) -> Run:
    venv.create(folder, symlinks=True)
    if with_hook:
        shutil.copy(Path(__file__).parents[1] / "memwatch.pth", *folder.glob("lib/*/site-packages"))
    environment = clean_environment() | variables

    def run() -> float:
        started = time.perf_counter()
        subprocess.run([folder / "bin/python", "-c", "pass"], env=environment, check=True)
        return time.perf_counter() - started

    return run


def timed(code: str, variables: Environment) -> Run:
    command, environment = [sys.executable, "-c", code], clean_environment() | {**variables}
    return lambda: float(
        subprocess.check_output([*command, str(time.monotonic())], env=environment)
    )


def hook_of(bundle: Path) -> dict[str, str]:
    """A bundle is usually read-only, and so gains no bytecode."""
    return {"PYTHONPATH": f"{bundle}/hook", "PYTHONDONTWRITEBYTECODE": "1"}


def report_job(variables: Environment, pairs: int) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as records:
        watched = timed(TIMED_JOB, {**variables, "MEMWATCH": "1", "MEMWATCH_DIR": records})
        report("A job's first tensor, MEMWATCH=1", timed(TIMED_JOB, {}), watched, pairs)
    # The import's own spread is larger than what is added, so that is also timed by itself.
    report("memwatch's start alone", lambda: 0.0, timed(TIMED_START, variables), pairs // 4)


def report_python(scratch: Path, pairs: int) -> None:
    starts = [bare_start(scratch / str(hook), with_hook=hook) for hook in (False, True)]
    report("Python's start, MEMWATCH unset", *starts, pairs)
    subprocess.run([sys.executable, "-m", "memwatch", "bundle", scratch / "bundle"], check=True)
    hook = hook_of(scratch / "bundle")
    attached = bare_start(scratch / "attached", with_hook=False, MEMWATCH="1", **hook)
    report("Python's start, with a bundle's hook", starts[0], attached, pairs)
    for bytecode in [*scratch.glob("bundle/**/__pycache__")]:
        shutil.rmtree(bytecode)
    report("The same, with no bytecode for this Python", starts[0], attached, pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=48, help="of jobs; ten times that of starts")
    parser.add_argument("--bundle", type=Path, help="time only jobs, with memwatch from this one")
    options = parser.parse_args()
    if options.bundle:
        report_job(hook_of(options.bundle.resolve()), options.pairs)
    else:
        subprocess.run([sys.executable, "-m", "memwatch", "build"], check=True, capture_output=True)
        compileall.compile_dir(Path(__file__).parents[1] / "memwatch", quiet=1)  # as pip does
        with tempfile.TemporaryDirectory() as scratch:
            report_python(Path(scratch), 10 * options.pairs)
        report_job({}, options.pairs)
