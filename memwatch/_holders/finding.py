"""holders(), and the same search for memory tests and OOM reports."""

import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import torch

from memwatch._holders.nodes import CAN_READ_SAVED, safe_node_reader
from memwatch._holders.other_threads import OtherThreads
from memwatch._holders.paths import Path, Search
from memwatch._holders.roots import library_roots, user_roots
from memwatch._holders.search_thread import run_on_search_thread
from memwatch._holders.tensors import GRAPH, Inventory, Owner, Storage
from memwatch._record.oom import Holding
from memwatch._runtime import counting, devices
from memwatch._runtime.devices import DeviceLike
from memwatch._runtime.dynamo import breaks_the_graph
from memwatch._runtime.objects import live_instances
from memwatch._sizes import format_size
from memwatch._text import plural

_UNKNOWN = Path("{}", "no variable that was found", "no variable that was found")
_MIN_COLLECTION_ITEMS = 8
# Listing more would take too long, and much memory. Then only what variables lead to is found.
_MAX_OBJECTS = 10_000_000
_OBJECTS_A_SECOND = 5_000_000


@dataclass(frozen=True)
class Holder:
    """Tensors that are alike and are held alike. Views of one storage count once."""

    device: str
    size_bytes: int  # of them all
    count: int
    shape: tuple[int, ...] | None  # None if they differ
    dtype: str | None
    held_by: str
    allocated_by: str | None

    def _stored(self) -> Holding:
        shape = None if self.shape is None else list(self.shape)
        return Holding(
            self.size_bytes, self.count, shape, self.dtype, self.held_by, self.allocated_by
        )

    def __str__(self) -> str:
        return f"{format_size(self.size_bytes):>11}  {self.device}  {self._stored().describe()}"


class Holders(list[Holder]):
    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "No live tensors."


class Collection(NamedTuple):
    """Something that has gathered many tensors or graphs, as a leak does."""

    name: str
    count_of_items: int
    size_bytes: int
    has_graphs: bool


class Findings(NamedTuple):
    holders: Holders  # the largest first
    bytes_by_role: Counter[str | None]
    largest_collection: Collection | None
    addresses: set[int]
    has_gradients: bool
    has_graphs: bool
    is_complete: bool  # or a part of the search ran out of time


def module_that_allocated(device: str, address: int) -> str | None:
    if counting.tracing is None:
        return None
    account = counting.library().inspecting.account_of_block(devices.number_of(device), address)
    return "{} ({})".format(*counting.tracing.account_name(account)) if account else None


def find(
    is_wanted: Callable[[str, int], bool],
    frame: types.FrameType | None,
    seconds: float,
    allocated_by: Callable[[str, int], str | None] = module_that_allocated,
    stopped_threads: Sequence[int] = (),
    should_continue: Callable[[], bool] = lambda: True,
) -> Findings:
    """The callables take a storage's device and address. What is returned holds no tensor.

    It runs on the calling thread. From a job's thread, use find_on_search_thread().
    """
    is_complete = True

    def budget(share: float) -> Callable[[], bool]:
        deadline = monotonic() + share * seconds

        def has_time() -> bool:
            nonlocal is_complete
            is_complete &= (is_left := monotonic() < deadline and should_continue())
            return is_left

        return has_time

    nodes = safe_node_reader()
    other_threads = OtherThreads({threading.get_ident(), *stopped_threads})
    with torch._C.DisableTorchFunction():
        inventory, search = Inventory(other_threads, nodes), Search()
        if sys.getallocatedblocks() < min(_MAX_OBJECTS, seconds * _OBJECTS_A_SECOND):
            for kind in (torch.Tensor, torch.optim.Optimizer):
                inventory.add(live_instances(kind), budget(1 / 2))
        # The libraries' objects are many, and seldom hold much.
        for roots in (user_roots, library_roots):
            search.explore(roots(frame), budget(1 / 4))
            inventory.add(search.found, budget(1 / 4))  # which include those frozen by gc.freeze()
            inventory.add_graphs(search.paths.__contains__, budget(1 / 4))
            storages = [storage for key, storage in inventory.storages.items() if is_wanted(*key)]
            lost = [s for s in storages if not any(id(k.tensor) in search.paths for k in s.owners)]
            if 50 * sum(s.size_bytes for s in lost) <= sum(s.size_bytes for s in storages):
                break
        inventory.add_graphs(lambda _: True, budget(1 / 8))
    storages = [storage for key, storage in inventory.storages.items() if is_wanted(*key)]
    held, roles = [], Counter[str | None]()
    for storage in storages:
        owner = min(storage.owners, key=lambda each: _owner_rank(each, search.paths))
        key = id(owner.tensor)
        # A view of a part would give a shape that does not explain the size.
        form = next((each for each in (owner, *storage.owners) if each.is_whole), owner)
        path, terms = search.paths.get(key, _UNKNOWN), inventory.terms.get(key, 1)
        origin = allocated_by(storage.device, storage.address)
        held.append(_Held(storage, path, owner.how, key, terms, origin, form.shape, form.dtype))
        roles[storage.role] += storage.size_bytes
    addresses = {storage.address for storage in storages}
    were_idle = not other_threads.were_active
    collection = _largest_collection(held)
    has_graphs = were_idle and CAN_READ_SAVED and nodes is not None
    return Findings(
        _grouped(held), roles, collection, addresses, were_idle, has_graphs, is_complete
    )


def find_on_search_thread(
    is_wanted: Callable[[str, int], bool],
    frame: types.FrameType | None,
    seconds: float,
    allocated_by: Callable[[str, int], str | None] = module_that_allocated,
) -> Findings:
    safe_node_reader()  # builds the shim on this thread, where that can be interrupted
    return run_on_search_thread(
        lambda should_continue: find(is_wanted, frame, seconds, allocated_by, (), should_continue)
    )


class _Held(NamedTuple):
    storage: Storage
    path: Path
    how: str
    owner_id: int
    terms: int
    origin: str | None
    shape: tuple[int, ...] | None
    dtype: str


def _owner_rank(owner: Owner, paths: dict[int, Path]) -> tuple[bool, bool, bool]:
    return id(owner.tensor) not in paths, owner.how == GRAPH, not owner.is_whole


def _grouped(held: list[_Held]) -> Holders:
    groups: dict[object, list[_Held]] = {}
    for each in held:
        storage, path = each.storage, each.path
        kind = None if each.how == GRAPH else (each.shape, each.dtype, each.origin)
        key = storage.device, path.wording, path.pattern, each.how, kind
        groups.setdefault(key, []).append(each)
    rows = map(_holder, groups.values())
    return Holders(sorted(rows, key=lambda row: (-row.size_bytes, row.held_by)))


def _holder(group: list[_Held]) -> Holder:
    first = max(group, key=lambda each: each.storage.size_bytes)
    path = (
        first.path.then(".grad") if first.how == ".grad" and first.path != _UNKNOWN else first.path
    )
    held_by = path.text(as_pattern=len({each.owner_id for each in group}) > 1)
    is_uniform = len({(each.shape, each.dtype) for each in group}) == 1
    if first.how == GRAPH:
        held_by = "an autograd graph" if path == _UNKNOWN else f"the autograd graph of {held_by}"
    return Holder(
        device=first.storage.device,
        size_bytes=sum(each.storage.size_bytes for each in group),
        count=len(group),
        shape=first.shape if is_uniform else None,
        dtype=first.dtype if is_uniform else None,
        held_by=held_by,
        allocated_by=_origins(group),
    )


def _origins(group: list[_Held]) -> str | None:
    """A graph is one row, though many modules or lines have allocated it."""
    sizes = Counter[str | None]()
    for each in group:
        sizes[each.origin] += each.storage.size_bytes
    largest = next((origin for origin, _ in sizes.most_common() if origin), None)
    if largest and len(sizes) > 1:
        return f"{largest} and {plural(len(sizes) - 1, 'other')}"
    return largest


def _largest_collection(held: list[_Held]) -> Collection | None:
    groups: dict[str, list[_Held]] = {}
    for each in held:
        if each.storage.role is None and (
            each.path.is_collected or each.terms >= _MIN_COLLECTION_ITEMS
        ):
            groups.setdefault(each.path.text(as_pattern=True), []).append(each)
    found = [
        Collection(
            name,
            sum({each.owner_id: each.terms for each in group}.values()),
            sum(each.storage.size_bytes for each in group),
            any(each.how == GRAPH for each in group),
        )
        for name, group in groups.items()
    ]
    many = (
        collection for collection in found if collection.count_of_items >= _MIN_COLLECTION_ITEMS
    )
    return max(many, key=lambda collection: collection.size_bytes, default=None)


@breaks_the_graph
def holders(device: DeviceLike = None, *, limit: int | None = 10) -> Sequence[Holder]:
    """The largest live tensors on `device`, or by default on all, and what keeps them alive.

    It searches all of Python's objects, which can take a few seconds.
    """
    if limit is not None and limit < 0:
        raise ValueError(f"The limit must be None or at least 0, not {limit}.")
    name = None if device is None else devices.name_of(devices.number_of(device))
    found = find_on_search_thread(lambda own, _: name in (None, own), sys._getframe(1), seconds=10)
    return Holders(found.holders[:limit])
