"""Which devices there are and which one a caller means, all without initialising CUDA."""

import ctypes
import os
from functools import cache

import torch

from memwatch._errors import MemwatchError
from memwatch._settings import Settings, current_settings
from memwatch._shim.library import CPU, MAX_CUDA_DEVICES
from memwatch._shim.sources import torch_has_cuda, torch_is_for_rocm
from memwatch._text import plural

DeviceLike = torch.device | str | int | None

_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia/version")
_numbers: dict[DeviceLike, int] = {}


@cache
def has_nvidia_driver() -> bool:
    if any(map(os.path.exists, _DRIVER_FILES)):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")  # WSL has no such files. Loading it initialises nothing.
    except OSError:
        return False
    return True


def watched_kinds(settings: Settings) -> tuple[str, ...]:
    if settings.devices is not None:
        return settings.devices
    return ("cuda",) if _may_have_gpus() else ("cpu",)


def _may_have_gpus() -> bool:
    """ROCm's cannot be counted, but the CPU's figures must not be passed off as theirs."""
    return torch_is_for_rocm() or (torch_has_cuda() and has_nvidia_driver())


def name_of(number: int) -> str:
    return "cpu" if number == CPU else f"cuda:{number}"


def kind_of(number: int) -> str:
    return "cpu" if number == CPU else "cuda"


def number_of(device: DeviceLike) -> int:
    """CUDA's index, or CPU. None is the current GPU, or the CPU if no GPU is in view."""
    if device is None:
        return _current_gpu() if _gpu_is_the_default() else CPU
    if type(device) not in (str, int, torch.device):
        device = _as_plain_type(device)
    if (number := _numbers.get(device)) is not None:
        return number
    kind, index = _parse(device)
    number = CPU if kind == "cpu" else _existing_gpu(device, index)
    if kind == "cpu" or index is not None:  # plain "cuda" follows the current device
        _numbers[device] = number
    return number


@cache
def _gpu_is_the_default() -> bool:
    return "cuda" in watched_kinds(current_settings()) and gpu_count() > 0


def gpu_count() -> int:
    return torch.cuda.device_count() if _may_have_gpus() else 0


def _current_gpu() -> int:
    # torch.cuda.current_device() would initialise CUDA.
    return torch._C._cuda_getDevice() if torch.cuda._initialized else 0


def _as_plain_type(device: object) -> str | int:
    if isinstance(device, str):
        return str.__str__(device)
    if hasattr(device, "__index__") and not isinstance(device, bool):
        return int(device.__index__())
    raise _bad_device(device)


def _parse(device: torch.device | str | int) -> tuple[str, int | None]:
    # Parsed here because torch.device wraps an index round at 256, and so names another GPU.
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    kind, colon, index = text.strip().lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise _bad_device(device)
    return kind, int(index) if colon else None


def _existing_gpu(device: DeviceLike, index: int | None) -> int:
    count = min(gpu_count(), MAX_CUDA_DEVICES)
    number = _current_gpu() if index is None else index
    if number >= count:
        seen = f"sees {plural(count, 'GPU')}" if torch_has_cuda() else "has no CUDA support"
        raise MemwatchError(f"There is no device {device!r}: this torch {seen}.")
    return number


def _bad_device(device: object) -> MemwatchError:
    return MemwatchError(
        f"{device!r} is not a device that memwatch counts. Use 'cpu', 'cuda', 'cuda:1', "
        "a GPU's index or a torch.device."
    )
