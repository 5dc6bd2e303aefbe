"""What each shim in the wheel must get right on the stand-in CUDA runtime."""

import platform
import re
from pathlib import Path

import torch

import memwatch

MiB = 1 << 20


def block(size_bytes: int) -> torch.Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


assert memwatch.enable()
kept = block(24 * MiB)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    block(24 * MiB).copy_(kept)
graph.replay()
graph.reset()
try:
    block(1 << 40)
except torch.OutOfMemoryError:
    block(1)

snapshot = memwatch.snapshot()
assert snapshot.peak_allocated_bytes == torch.cuda.max_memory_allocated() >= 48 * MiB
assert snapshot.reserved_bytes == torch.cuda.memory_reserved()
assert (snapshot.ooms, snapshot.graph_pool_bytes) == (1, 0)
assert memwatch.profile(at="peak").by("line")["job.py:15"] == 48 * MiB
(shim,) = set(re.findall(r"/prebuilt/(shim-\S+)", Path("/proc/self/maps").read_text()))
print(f"Ran {shim} with torch {torch.__version__} on {' '.join(platform.libc_ver())}")
