"""What other libraries hold on a GPU. Only those that the job has already started are asked."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch


def _loaded(name: str) -> Any:
    module = sys.modules.get(name)
    if type(module) is not ModuleType:  # a lazy one would load at the first look
        return None
    return None if getattr(module.__spec__, "_initializing", True) else module


def _cupy(gpu: int) -> int | None:
    if (cupy := _loaded("cupy")) is None:
        return None
    # Never set back, since that would open a context on the first GPU.
    if cupy.cuda.runtime.getDevice() != gpu:
        cupy.cuda.runtime.setDevice(gpu)
    return int(cupy.get_default_memory_pool().total_bytes())


def _jax(gpu: int) -> int | None:
    # Not jax.devices(), which would start its backend and take most of the GPU.
    backend = getattr(_loaded("jax._src.xla_bridge"), "_backends", {}).get("cuda")
    for device in backend.local_devices() if backend else ():
        if device.local_hardware_id == gpu:
            stats = device.memory_stats()
            return int(stats.get("pool_bytes", stats["bytes_in_use"]))
    return None


_ASKED: dict[str, Callable[[int], int | None]] = {"CuPy": _cupy, "JAX": _jax}


def library_bytes(gpu: int) -> dict[str, int]:
    """Call it on a thread of memwatch's own, and only for a GPU that torch has allocated on."""
    found = {}
    for name, ask in _ASKED.items():
        with suppress(Exception):  # a release whose insides differ
            if (size_bytes := ask(gpu)) is not None:
                found[name] = size_bytes
    return found


def _tensorflow(_gpu: int) -> bool:
    context = getattr(_loaded("tensorflow.python.eager.context"), "_context", None)
    return any(":GPU:" in name for name in getattr(context, "_context_devices", None) or ())


def _cufft(gpu: int) -> bool:
    return bool(torch._cufft_get_plan_cache_size(gpu))


def _nccl(_gpu: int) -> bool:
    groups = torch.distributed.distributed_c10d._world.pg_map
    return any("nccl" in str(backend) for backend, _ in list(groups.values()))


_SILENT = {"TensorFlow": _tensorflow, "cuFFT": _cufft, "NCCL": _nccl}


def silent_libraries(gpu: int) -> list[str]:
    """Those that hold some of its memory and cannot say how much, the greediest first."""
    found = []
    for name, is_in_use in _SILENT.items():
        with suppress(Exception):
            found += [name] * is_in_use(gpu)
    return found
