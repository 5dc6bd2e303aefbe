"""snapshot() and reset_peaks()."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from memwatch._backends.backend import Space, displaced_error
from memwatch._backends.spaces import BACKENDS, DeviceLike, find_space
from memwatch._errors import MemwatchError, warn_unwatched
from memwatch._record.statistics import SNAPSHOT_NAMES, UNKNOWN
from memwatch._runtime import counting, profiling
from memwatch._runtime.dynamo import breaks_the_graph, never_compiled
from memwatch._settings import torch_env_disables_caching
from memwatch._sizes import format_size
from memwatch._table import Column, Table
from memwatch._text import plural

_MODULE_ROWS = 10


class ModuleBytes(NamedTuple):
    module: str
    phase: str
    allocated_bytes: int


def _largest_first(parts: Iterable[tuple[str, str, int]]) -> tuple[ModuleBytes, ...]:
    ordered = sorted(parts, key=lambda part: (-part[2], part))
    return tuple(ModuleBytes(*part) for part in ordered if part[2])


class _UnknownPeaks:
    """Inductor reorders work, so a reset in compiled code has no instant to count from."""

    def __init__(self) -> None:
        # Compiled code only sets this, a side effect that Dynamo replays at each call.
        self.on_all_devices = False
        self.devices: set[int] = set()

    def update(self) -> set[int]:
        if self.on_all_devices:
            self.on_all_devices = False
            self.devices = {space.number for each in BACKENDS.values() for space in each.spaces}
        return self.devices


_unknown_peaks = _UnknownPeaks()


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """One device's figures at one instant. A figure that cannot be known is None.

    Peaks run from the start of counting, or from the last `reset_peaks()`. Subtracting one snapshot
    from another gives the change in each figure.
    """

    __module__ = "memwatch"

    device: str
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    graph_pool_bytes: int | None = None
    graph_pool_released_bytes: int | None = None
    allocations: int | None = None
    ooms: int | None = None
    # With MEMWATCH_MODULES, the allocated bytes by what allocated them, the largest first.
    modules: tuple[ModuleBytes, ...] | None = field(default=None, repr=False)

    def __sub__(self, earlier: "Snapshot") -> "Snapshot":
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        if earlier.device != self.device:
            raise MemwatchError(
                f"Cannot subtract a snapshot of {earlier.device} from one of {self.device}."
            )
        pairs = {name: (getattr(self, name), getattr(earlier, name)) for name in SNAPSHOT_NAMES}
        changes = {name: new - old for name, (new, old) in pairs.items() if None not in (new, old)}
        if self.modules is not None and earlier.modules is not None:
            moved = Counter({part[:2]: part[2] for part in self.modules})
            moved.subtract({part[:2]: part[2] for part in earlier.modules})
            changes["modules"] = _largest_first((*key, size) for key, size in moved.items())
        return SnapshotChange(device=self.device, **changes)

    def as_dict(self) -> dict[str, Any]:
        """Every field, in types that JSON can hold."""
        modules = None if self.modules is None else [part._asdict() for part in self.modules]
        figures = {name: getattr(self, name) for name in SNAPSHOT_NAMES}
        return {"device": self.device, **figures, "modules": modules}

    def _size(self, size_bytes: int | None) -> str:
        return format_size(size_bytes, signed=isinstance(self, SnapshotChange))

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        size = self._size
        rows = [
            ["allocated", size(self.allocated_bytes), size(self.peak_allocated_bytes)],
            ["reserved", size(self.reserved_bytes), size(self.peak_reserved_bytes)],
        ]
        if self.graph_pool_bytes:
            rows.append(["in graph pools", size(self.graph_pool_bytes), ""])
        if self.ooms:
            rows.append(["OOMs", str(self.ooms), ""])
        for module, phase, size_bytes in (self.modules or ())[:_MODULE_ROWS]:
            rows.append([f"{module} {phase}", size(size_bytes), ""])
        columns = Column(self.device), Column("now", is_number=True), Column("peak", is_number=True)
        return Table(columns, rows).html()

    def __str__(self) -> str:
        size = self._size
        text = (
            f"{self.device}: {size(self.allocated_bytes)} allocated "
            f"(peak {size(self.peak_allocated_bytes)}), {size(self.reserved_bytes)} reserved "
            f"(peak {size(self.peak_reserved_bytes)})"
        )
        if self.graph_pool_bytes:
            text += f", {size(self.graph_pool_bytes)} in graph pools"
        return f"{text}, {plural(self.ooms, 'OOM')}" if self.ooms else text


class SnapshotChange(Snapshot):
    """The difference of two snapshots, which prints with signs."""


@breaks_the_graph
def snapshot(device: DeviceLike = None) -> Snapshot:
    """The figures of `device`: the current one by default, or "cuda:1", 1, "cpu" and the like.

    The first call starts counting, if MEMWATCH=1 or `enable()` has not. It never initialises CUDA.
    """
    number, name, backend = space = find_space(device)
    try:
        shim = backend.start()
    except MemwatchError as cause:
        return _snapshot_without_shim(space, cause)
    # A frozen dataclass's __init__ would take longer than all of the rest.
    result = object.__new__(Snapshot)
    values = result.__dict__
    values["device"] = name
    if profiling.shows_modules:
        figures, parts = shim.read_modules(number)
        values["modules"] = _largest_first(parts)
    else:
        figures = shim.read_snapshot(number)
    (  # SNAPSHOT_NAMES, spelt out because zip() is three times as slow
        values["allocated_bytes"],
        values["reserved_bytes"],
        values["peak_allocated_bytes"],
        values["peak_reserved_bytes"],
        values["graph_pool_bytes"],
        values["graph_pool_released_bytes"],
        values["allocations"],
        values["ooms"],
    ) = figures
    if UNKNOWN in figures:
        if figures[0] == UNKNOWN:
            raise displaced_error(backend.name)
        values.update({name: None for name in SNAPSHOT_NAMES if values[name] == UNKNOWN})
    if _unknown_peaks.on_all_devices or number in _unknown_peaks.devices:
        values.update(peak_allocated_bytes=None, peak_reserved_bytes=None)
    return result


def _snapshot_without_shim(space: Space, cause: MemwatchError) -> Snapshot:
    warn_unwatched(cause)
    number, name, backend = space
    if backend.is_on_host:
        return Snapshot(device=name)
    if not torch.get_device_module(backend.name).is_initialized():
        return Snapshot(device=name, allocated_bytes=0, reserved_bytes=0)
    try:
        stats = torch.get_device_module(backend.name).memory_stats_as_nested_dict(number)
    except RuntimeError:  # a plugged-in allocator keeps no statistics
        raise cause from None
    if not stats["reserved_bytes"]["all"]["peak"] and torch_env_disables_caching():
        return Snapshot(device=name)  # torch counts nothing then
    # torch's peaks and counters move when the job resets them, so they cannot stand in for ours.
    return Snapshot(
        device=name,
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        reserved_bytes=stats["reserved_bytes"]["all"]["current"],
    )


@never_compiled
def reset_peaks(device: DeviceLike = None) -> None:
    """Start the peaks that `snapshot()` reports afresh, on `device` or by default on every device.

    Open scopes, the metrics and torch's own peaks stay as they are. After a call in compiled code,
    snapshots give None for peaks until a call outside it.
    """
    if is_dynamo_compiling():
        _unknown_peaks.on_all_devices = True
        return
    number, _, backend = find_space(device)
    _unknown_peaks.devices = set() if device is None else _unknown_peaks.update() - {number}
    _unknown_peaks.on_all_devices = False
    try:
        backend.start()
    except MemwatchError as cause:
        warn_unwatched(cause)
    if counting.is_loaded():
        counting.library().reset_peaks(number if device is not None else None)
