"""What the driver says of each GPU. A query that fails does not affect the others."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from memwatch._threads import native_lock, start_hidden_thread

_TIMEOUT_SECONDS = 2.0


class Gpu(NamedTuple):
    uuid: str  # as records spell it
    used_bytes: int
    free_bytes: int
    capacity_bytes: int
    # PID and bytes of each process, in the PID namespace of the driver's choosing.
    processes: tuple[tuple[int, int], ...] = ()
    utilization_percent: int | None = None  # how much of the time a kernel was running


# Given the UUIDs that records name. None means that there is no driver to ask.
GpuSource = Callable[[Collection[str]], list[Gpu] | None]


class Nvml:
    """A GpuSource. NVML can hang on a faulty GPU, so a thread asks it, and only one at a time."""

    def __init__(self, timeout_seconds: float = _TIMEOUT_SECONDS) -> None:
        self._timeout_seconds = timeout_seconds
        self._busy = native_lock()
        self._is_ready = False

    def __call__(self, uuids: Collection[str]) -> list[Gpu] | None:
        if not self._busy.acquire(blocking=False):
            return None
        answers: list[list[Gpu]] = []

        def ask() -> None:
            try:
                answers.append(self._ask(uuids))
            except Exception:  # no pynvml, no driver, or one that is being replaced
                self._is_ready = False
            finally:
                self._busy.release()

        try:
            wait = start_hidden_thread(ask)
        except RuntimeError:  # a limit on threads, or an early Python 3.12 that is exiting
            self._busy.release()
            return None
        wait(self._timeout_seconds)
        return answers[0] if answers else None

    def _ask(self, uuids: Collection[str]) -> list[Gpu]:
        import pynvml

        if not self._is_ready:
            pynvml.nvmlInit()
            self._is_ready = True
        gpus, seen = [], set()
        may_have_instances = False
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                seen.add(uuid := pynvml.nvmlDeviceGetUUID(handle))
                if _is_partitioned(handle):  # its memory is the sum of instances that share none
                    may_have_instances = True
                else:
                    gpus.append(_describe(handle, uuid))
            except pynvml.NVMLError:
                may_have_instances = True
        for uuid in sorted(set(uuids) - seen) if may_have_instances else ():
            # CUDA gives a MIG instance's UUID without saying that it is one.
            for spelling in ("MIG-" + uuid.removeprefix("GPU-"), uuid):
                with suppress(pynvml.NVMLError):
                    gpus.append(_describe(pynvml.nvmlDeviceGetHandleByUUID(spelling), uuid))
                    break
        return gpus


def _is_partitioned(handle: Any) -> bool:
    import pynvml

    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError:
        return False


def _describe(handle: Any, uuid: str) -> Gpu:
    import pynvml

    try:  # as nvidia-smi does, which leaves out what the driver keeps for itself
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    try:
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        listed = []
    processes = tuple((each.pid, each.usedGpuMemory or 0) for each in listed)
    return Gpu(uuid, memory.used, memory.free, memory.total, processes)
