"""What `memwatch doctor` says of NVML, and of each GPU that it cannot read."""

from importlib.util import find_spec
from typing import Literal

from memwatch._host.nvml import UnreadableGpu, lacks_persistence_mode, read_gpus
from memwatch._threads import call_with_timeout

# Enough to start eight GPUs that have no persistence mode.
_TIMEOUT_SECONDS = 30
_WITHOUT_IT = "Counting works without it; headroom and the figures of whole GPUs do not."
_EXPLANATIONS = {
    "lost": "lost. Look for an Xid in `dmesg`, then reset the GPU or reboot.",
    "unsupported": f"NVML has no memory figure, as where the CPU shares the memory. {_WITHOUT_IT}",
    "denied": "no permission to read the whole GPU. With MIG, an exporter's container needs "
    "NVIDIA_MIG_MONITOR_DEVICES=all and CAP_SYS_ADMIN to see other containers' instances.",
}
_NO_PERSISTENCE = (
    "Persistence mode is off, so NVML is slow to open, and an exporter keeps it open while jobs "
    "run, which blocks any GPU's reset. Start nvidia-persistenced."
)


def check_nvml() -> tuple[Literal["ok", "note", "problem"], str]:
    if find_spec("pynvml") is None:
        return "problem", "pynvml is missing. Run `pip install nvidia-ml-py`."
    import pynvml

    try:
        version, unreadable, is_slow = call_with_timeout(_ask, _TIMEOUT_SECONDS)
    except TimeoutError:
        return "problem", "The driver does not answer. Look for an Xid in `dmesg`."
    except pynvml.NVMLError as error:
        return "note", (
            f"{error}. It comes with the NVIDIA driver; in a container, add `utility` to "
            f"NVIDIA_DRIVER_CAPABILITIES. {_WITHOUT_IT}"
        )
    remarks = [
        f"GPU {', '.join(numbers)}: {explanation}"
        for reason, explanation in _EXPLANATIONS.items()
        if (numbers := [str(gpu.number) for gpu in unreadable if gpu.reason == reason])
    ]
    remarks += [_NO_PERSISTENCE] * is_slow
    if not remarks:
        return "ok", f"driver {version}"
    text = " ".join([f"driver {version}.", *remarks])
    return "problem" if any(gpu.reason == "lost" for gpu in unreadable) else "note", text


def _ask() -> tuple[str, list[UnreadableGpu], bool]:
    import pynvml

    pynvml.nvmlInit()
    try:
        unreadable = [gpu for gpu in read_gpus((), {}) if isinstance(gpu, UnreadableGpu)]
        return pynvml.nvmlSystemGetDriverVersion(), unreadable, lacks_persistence_mode()
    finally:
        pynvml.nvmlShutdown()
