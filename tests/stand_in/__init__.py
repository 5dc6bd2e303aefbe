"""Builds the stand-in CUDA runtime, and asks it questions from inside a job."""

import ctypes
import hashlib
import subprocess
from functools import cache
from pathlib import Path

import filelock
import torch

from memwatch._shim import toolchain

HERE = Path(__file__).parent
BUILD_DIR = HERE.parents[1] / "build"
UUIDS = [f"GPU-{b * 4}-{b * 2}-{b * 2}-{b * 2}-{b * 6}" for b in ("a0", "a1")]
CAPACITY_BYTES = 4 << 30
CONTEXT_BYTES = 100 << 20
LIBRARIES = {
    "libcuda.so.1": ["devices.cpp", "memory.cpp", "streams.cpp", "cublas.cpp"],
    "libnvidia-ml.so.1": ["nvml.cpp"],
}


@cache
def environment():
    """The variables that put a process on the stand-in."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    digest = hashlib.sha256(sources).hexdigest()[:12]
    folder = BUILD_DIR / f"stand-in-cuda{torch.version.cuda}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        for name, files in LIBRARIES.items():
            if not (folder / name).exists():
                compile_library(name, files, folder / "unfinished")
                (folder / "unfinished").rename(folder / name)
    preload = " ".join(str(folder / name) for name in LIBRARIES)
    return {"LD_PRELOAD": preload, "CUDA_VISIBLE_DEVICES": "0,1"}


def compile_library(soname, files, output):
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    flags += [f"-isystem{folder}" for folder in toolchain.find_cuda_headers()]
    command = [*toolchain.find_compiler(), *flags, *files, f"-Wl,-soname,{soname}", "-ldl"]
    subprocess.run([*command, "-o", output], cwd=HERE, check=True)


def _ask(name, *arguments):
    function = getattr(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}")
    function.restype = ctypes.c_size_t if name == "used_bytes" else ctypes.c_int
    return function(*arguments)


def is_in_use():
    return hasattr(ctypes.CDLL(None), "stand_in_used_bytes")


def has_context(index):
    return bool(_ask("has_context", index))


def used_bytes(index):
    return _ask("used_bytes", index)


def set_busy(value):
    _ask("set_busy", value)


def hold_frees(value):
    _ask("hold_frees", value)


def frees_waiting():
    return _ask("frees_waiting")


def pool_questions():
    """How often this thread has asked for a pool's figures."""
    return _ask("pool_questions")
