"""What a device has, and what it held before a plan began."""

from collections.abc import Iterable

import torch

from memwatch._backends.backend import Space
from memwatch._backends.spaces import BACKENDS
from memwatch._job.snapshots import snapshot
from memwatch._plan.messages import Gpu
from memwatch._probe.trace import storage_of

# Where torch keeps tensors that are on no accelerator.
HOST = next(backend for backend in BACKENDS.values() if backend.is_on_host)


class Memory:
    """Make it before the trace starts."""

    def __init__(self, space: Space) -> None:
        self._space, self._shim = space, space.backend.start()
        self._accelerator = (
            None if space.backend.is_on_host else torch.get_device_module(space.backend.name)
        )
        figures = snapshot(space.name)
        self.setup_peak_bytes = figures.peak_allocated_bytes or 0
        self._older_bytes = figures.allocated_bytes or 0
        self._sizes: dict[int, int] = {}  # of the older blocks that are known, by their addresses
        # Without segments, it has the driver's pool, which maps pages as expandable ones do.
        self._has_segments = space.backend.settings_variable is not None
        self._is_expandable = not self._has_segments
        for segment in (
            self._accelerator.memory_snapshot() if self._accelerator and self._has_segments else ()
        ):
            if segment["device"] == space.number:
                self._is_expandable |= segment["is_expandable"]
                used = (b for b in segment["blocks"] if b["state"] == "active_allocated")
                self._sizes |= {block["address"]: block["size"] for block in used}

    def locate(self, tensors: Iterable[torch.Tensor]) -> dict[int, int]:
        """The addresses of those in this space, by their id(). Call it before any change."""
        device, addresses = torch.device(self._space.name), {}
        for tensor in tensors:
            if not torch.nn.parameter.is_lazy(tensor) and tensor.device == device:
                addresses[id(tensor)] = address = storage_of(tensor).data_ptr()
                number, size_bytes = self._shim.traced_block(self._space.number, address)
                if size_bytes and not number:
                    self._sizes[address] = size_bytes
                elif not size_bytes and not self._accelerator and address not in self._sizes:
                    # Nothing counted the host's blocks before memwatch was on.
                    self._sizes[address] = storage_of(tensor).nbytes()
                    self._older_bytes += self._sizes[address]
        return addresses

    def older_bytes(self, but_for: Iterable[int]) -> int:
        """`but_for` has addresses of blocks that a recording counts in another way."""
        return max(0, self._older_bytes - sum(self._sizes.get(each, 0) for each in {*but_for}))

    def read_gpu(self) -> Gpu | None:
        if self._accelerator is None:
            return None
        index = self._space.number
        free_bytes, total_bytes = self._accelerator.mem_get_info(index)
        outside_bytes = total_bytes - free_bytes - (snapshot(self._space.name).reserved_bytes or 0)
        fraction = self._accelerator.get_per_process_memory_fraction(index)
        fraction_bytes = round(fraction * total_bytes) if fraction < 1 else None
        return Gpu(
            total_bytes,
            max(0, outside_bytes),
            fraction_bytes,
            self._is_expandable,
            fraction_counts_gaps=self._has_segments,
        )

    def spare_bytes(self) -> int | None:
        gpu = self.read_gpu()
        return gpu and gpu.room_bytes - (snapshot(self._space.name).allocated_bytes or 0)

    def has_graphs(self) -> bool:
        return bool(snapshot(self._space.name).graph_pool_bytes)

    def empty_cache(self) -> None:
        if self._accelerator:
            self._accelerator.empty_cache()
