"""Follows the GPU memory outside torch: other libraries' pools, and the CUDA context."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from memwatch._host.joining import join
from memwatch._host.nvml import Nvml
from memwatch._host.outside import is_near_context, outside_bytes, own_entry
from memwatch._record import context, folder
from memwatch._record.layout import SUFFIX, Device, Process
from memwatch._runtime.libraries import library_bytes
from memwatch._shim.library import Library
from memwatch._threads import native_lock, start_hidden_thread

_EVERY_SECONDS = 5
_MEASURING_SECONDS = 0.5
_MAX_READINGS = 10


class ContextMeter:
    """Measures one GPU's context, once. Two readings in a row must agree, since the driver's
    figure and torch's are not read at one instant, and a job's first step loads kernels.
    """

    def __init__(self, read: Callable[[], int | None]) -> None:
        self._read = read
        self._readings: list[int | None] = []
        self.is_done = False

    def measure(self) -> int | None:
        """Takes one more reading, and gives the context's size if that reading settles it."""
        reading = self._read()
        is_settled = self._readings[-1:] == [reading]
        self._readings.append(reading)
        self.is_done = is_settled or len(self._readings) == _MAX_READINGS
        # A far larger figure includes the pool of a library that cannot be asked for its size.
        if is_settled and reading and is_near_context(reading, context.FALLBACK_BYTES):
            return reading
        return None


class Poller:
    """It looks at a GPU only once torch has memory there, so that it never opens a context."""

    def __init__(
        self, shim: Library, process: Process, gpus: Mapping[int, Device], record_dir: Path
    ) -> None:
        self._shim, self._process, self._gpus = shim, process, gpus
        self._record = record_dir / (process.process_uid + SUFFIX)
        self._meters: dict[int, ContextMeter] = {}
        self.context_bytes: dict[str, int] = {}  # by the device's name, where measured
        self._is_over = native_lock()  # unlocked at the end
        self._is_over.acquire()
        self._join = start_hidden_thread(self._poll)

    def finish(self) -> None:
        """The thread must not be inside a library when Python shuts down."""
        self._is_over.release()
        self._join(1)

    def _poll(self) -> None:
        seconds = _MEASURING_SECONDS
        while not self._is_over.acquire(timeout=seconds):
            for gpu in self._gpus:
                if self._shim.read_snapshot(gpu)[1] > 0:
                    self._look_at(gpu)
            is_measured = self._meters and all(meter.is_done for meter in self._meters.values())
            seconds = _EVERY_SECONDS if is_measured else _MEASURING_SECONDS

    def _look_at(self, gpu: int) -> None:
        for name, size_bytes in library_bytes(gpu).items():
            self._shim.set_library_bytes(gpu, name, size_bytes)
        meter = self._meters.setdefault(gpu, ContextMeter(lambda: self._read_context(gpu)))
        if not meter.is_done and (context_bytes := meter.measure()):
            self.context_bytes[self._gpus[gpu].name] = context_bytes
            with suppress(OSError):  # the shim warns of a folder that cannot be written
                if self._record.exists():
                    path = self._record.with_suffix(context.SUFFIX)
                    data = context.encode(self.context_bytes)
                    folder.write_atomically(path, data, self._shim.create_file)

    def _read_context(self, gpu: int) -> int | None:
        pool_bytes = sum(library_bytes(gpu).values())
        figures = {"reserved_bytes": self._shim.read_snapshot(gpu)[1]}
        host = join([own_entry(self._process, self._gpus[gpu], figures)], Nvml())
        size_bytes = outside_bytes(host, pool_bytes, context.FALLBACK_BYTES)
        return None if size_bytes is None else size_bytes - pool_bytes
