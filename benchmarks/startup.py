"""What memwatch adds to the start of Python, and to `import torch`. Needs no GPU."""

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

TIMED_IMPORT = """
import os, time
started = time.perf_counter()
import torch
print(time.perf_counter() - started, flush=True)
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
    return lambda: float(subprocess.check_output(command, env=environment))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pairs", type=int, default=48, help="of imports; ten times that of starts"
    )
    pairs = parser.parse_args().pairs
    subprocess.run([sys.executable, "-m", "memwatch", "build"], check=True, capture_output=True)
    compileall.compile_dir(Path(__file__).parents[1] / "memwatch", quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as scratch:
        starts = [bare_start(Path(scratch, str(hook)), with_hook=hook) for hook in (False, True)]
        report("Python's start, MEMWATCH unset", *starts, 10 * pairs)
        bundle = Path(scratch, "bundle")
        subprocess.run([sys.executable, "-m", "memwatch", "bundle", bundle], check=True)
        hook = {"PYTHONPATH": f"{bundle}/hook", "MEMWATCH": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        attached = bare_start(Path(scratch, "attached"), with_hook=False, **hook)
        report("Python's start, with a bundle's hook", starts[0], attached, 10 * pairs)
        for bytecode in [*bundle.rglob("__pycache__")]:
            shutil.rmtree(bytecode)
        report("The same, with no bytecode for this Python", starts[0], attached, 10 * pairs)
        watched = timed(TIMED_IMPORT, {"MEMWATCH": "1", "MEMWATCH_DIR": f"{scratch}/records"})
        report("import torch, MEMWATCH=1", timed(TIMED_IMPORT, {}), watched, pairs)
        # The import's own spread is larger than what is added, so that is also timed by itself.
        report("memwatch's start alone", lambda: 0.0, timed(TIMED_START, {}), pairs // 4)
