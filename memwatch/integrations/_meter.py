"""What the callbacks share: each logging interval's figures, with no wait for the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import torch

from memwatch._backends.spaces import BACKENDS
from memwatch._errors import MemwatchError, describe, warn
from memwatch._job.intervals import Interval, Usage
from memwatch.integrations._ranks import Figures, RankExchange


@contextmanager
def never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{describe(error)} Training goes on without memory figures in its logs.")


class Meter:
    def __init__(self, device: torch.device) -> None:
        if device.type not in BACKENDS:
            raise MemwatchError(f"The memory of {device.type} devices cannot be counted.")
        self._backends = [BACKENDS[device.type]]
        self.ranks = RankExchange()  # first, so that it is made on every rank
        self._interval = Interval(self._backends)
        self._ceiling_this_second: dict[tuple[int, int], int] = {}

    def next_interval(self, step: int) -> dict[str, int]:
        """The figures of the one that ends, for the device with the highest peak."""
        ended, self._interval = self._interval, Interval(self._backends)  # with no gap
        usage = max(ended.end(), key=lambda each: each.end["peak_allocated_bytes"], default=None)
        figures = self._figures_of(usage) if usage else {}
        self.ranks.share(step, figures)
        return {f"memwatch/{name}": value for name, value in figures.items()}

    def close(self) -> None:
        self._interval.end()

    def _figures_of(self, usage: Usage) -> Figures:
        figures = {name: usage.end[name] for name in ("peak_allocated_bytes", "reserved_bytes")}
        if not usage.space.backend.is_on_host:
            # A replay uses its graph's pool without allocating.
            needed_bytes = figures["peak_allocated_bytes"] + max(0, usage.end["graph_pool_bytes"])
            figures["headroom_bytes"] = self._ceiling_bytes(usage) - needed_bytes
        return figures

    def _ceiling_bytes(self, usage: Usage) -> int:
        """Asking the driver is dear beside a short step, and the job's tensors do not move this."""
        number, _, backend = usage.space
        if (key := (number, int(monotonic()))) not in self._ceiling_this_second:
            module = torch.get_device_module(backend.name)
            free_bytes, total_bytes = module.mem_get_info(number)
            limit_bytes = total_bytes * module.get_per_process_memory_fraction(number)
            ceiling_bytes = min(usage.end["reserved_bytes"] + free_bytes, int(limit_bytes))
            self._ceiling_this_second = {key: ceiling_bytes}
        return self._ceiling_this_second[key]
