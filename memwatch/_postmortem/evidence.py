"""All that a diagnosis may reason from. It holds no tensor and no frame."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from memwatch._holders.finding import Held
from memwatch._holders.roots import Path
from memwatch._holders.tensors import GRADIENT
from memwatch._postmortem.stack import RunningCode
from memwatch._record.context import FALLBACK_BYTES
from memwatch._record.profile import Frame, Site
from memwatch._record.trend import Growth, High
from memwatch._shim.library import Age, Gap

# The parts of a GPU, besides the roles that tensors have.
OTHER_TENSORS, TENSORS, POOLS, CACHE = "other tensors", "tensors", "graph pools", "cache"
OUTSIDE, OTHERS, EITHER = "outside torch", "other processes", "outside torch or other processes"
MEM_POOLS, FREE = "memory pools", "free"  # the first is only what is idle in them


@dataclass(eq=False)
class SiteUse:
    site: Site  # with what it held at the OOM
    number: int  # the shim's
    ever_bytes: int = 0
    ever_count: int = 0
    age: Age | None = None
    named_bytes: int = 0  # that a variable was found to lead to
    highs: list[High] = field(default_factory=list)  # with the request's, if this site made it
    # Whether it keeps growing, by each of the two clocks.
    by_step: Growth | None = None
    by_allocation: Growth | None = None

    @property
    def grown_bytes(self) -> int:
        return max(
            (each.size_bytes for each in (self.by_step, self.by_allocation) if each), default=0
        )

    @property
    def is_replaced(self) -> bool:
        """Whether it grows, though its older blocks are gone."""
        if not self.grown_bytes or not self.age or self.ever_count < self.site.count + 2:
            return False
        base_bytes = self.highs[-1].size_bytes - self.grown_bytes
        start = next(high.allocations for high in self.highs if high.size_bytes > base_bytes)
        return self.site.count <= 2 or 2 * self.age.first_birth > start + self.highs[-1].allocations

    @property
    def is_enlarged(self) -> bool:
        """Whether it grows by replacing its blocks with larger ones."""
        return self.is_replaced and self.site.size_bytes * self.ever_count > (
            self.ever_bytes * self.site.count
        )

    @property
    def usual_bytes(self) -> float | None:
        """The mean size of the blocks that it has freed, if there have been a few."""
        count = self.ever_count - self.site.count
        return (self.ever_bytes - self.site.size_bytes) / count if count >= 3 else None


@dataclass(eq=False)
class Pile:
    """What one path leads to: its tensors, or what their autograd graphs have saved."""

    path: Path
    is_graph: bool
    blocks: list[Held] = field(default_factory=list)
    sites: Counter[SiteUse] = field(default_factory=Counter)  # bytes
    births: list[int] = field(default_factory=list)
    is_awaited: bool = False  # by a backward pass that is yet to come

    @cached_property
    def size_bytes(self) -> int:
        return sum(block.size_bytes for block in self.blocks)

    @cached_property
    def count(self) -> int:
        """Of tensors, or of the terms of a sum."""
        return sum({block.owner_id: block.terms for block in self.blocks}.values())

    @property
    def name(self) -> str:
        return self.path.text(as_pattern=len({block.owner_id for block in self.blocks}) > 1)

    @property
    def main_use(self) -> SiteUse | None:
        return self.sites.most_common(1)[0][0] if self.sites else None

    @property
    def main_site(self) -> Site | None:
        return use.site if (use := self.main_use) else None


class Cause(NamedTuple):
    verdict: str
    key: str  # by which cures.py knows it
    size_bytes: int
    reason: str
    holder: str = ""  # a variable, for the cure to name
    site: Site | None = None


@dataclass
class Evidence:
    requested_bytes: int  # 0 if it was another library that failed
    ceiling_bytes: int  # the GPU's capacity, or what the memory fraction allows
    spare_bytes: int  # what could still have been reserved
    is_limited: bool  # by the fraction, sooner than by the GPU
    parts: dict[str, int]
    tensor_bytes: int
    floors: list[list[int]]  # as in OomFacts, each with the level at the OOM added
    leak: Growth | None  # as `memwatch top` would say

    failed_library: str | None = None
    asker: SiteUse | None = None
    asking_stack: tuple[Frame, ...] = ()
    asked_bytes: int = 0  # the tensor's, where the request is a whole segment's
    awaits_backward: bool = False  # whether a backward pass will go through what is computed
    is_evaluating: bool = False  # whether the model that is running is in eval mode
    running_code: RunningCode = field(default_factory=RunningCode)
    running_parameters: frozenset[int] = frozenset()  # that model's, as owners' ids

    # Time goes by the device's count of allocations.
    now: int = 0
    step_ends: tuple[int, int] = (0, 0)  # the last step's, and the one's before
    sites: list[SiteUse] = field(default_factory=list)
    piles: list[Pile] = field(default_factory=list)
    was_searched: bool = True  # to the end, autograd's graphs included
    cycles: dict[Pile, str] = field(default_factory=dict)  # garbage, and what it is part of

    gaps: list[tuple[Gap, SiteUse | None]] = field(default_factory=list)
    stream: int = 0
    may_expand: bool = True  # whether expandable segments are off, and would harm nothing
    ignored_variable: str | None = None  # one that asks for them in vain
    context_bytes: int = FALLBACK_BYTES
    libraries: dict[str, int] = field(default_factory=dict)
    silent_libraries: list[str] = field(default_factory=list)
    neighbours: dict[str, int] = field(default_factory=dict)
    other_ranks: dict[str, int] = field(default_factory=dict)  # of this job, on this GPU

    @property
    def lacking_bytes(self) -> int:
        return max(0, self.requested_bytes - self.spare_bytes)

    @property
    def enough_bytes(self) -> int:
        """For a cause. Less might let this request through, and the next would fail."""
        return max(self.lacking_bytes, self.ceiling_bytes // 10)

    @cached_property
    def blocks(self) -> list[Held]:
        return [block for pile in self.piles for block in pile.blocks]

    @cached_property
    def training_times(self) -> set[int]:
        """Times at which a backward pass is known to have been running, or a step ended."""
        backward = [use for use in self.sites if use.site.phase == "backward"]
        return {
            *self.step_ends,
            *(use.age.last_allocation for use in backward if use.age),
            *(block.birth for block in self.blocks if block.role == GRADIENT),
        }

    @cached_property
    def last_trained(self) -> int:
        """0 if the job has not trained."""
        return max(self.training_times)

    @cached_property
    def parameter_shapes(self) -> Counter[tuple[int, ...]]:
        return Counter(b.shape for b in self.blocks if b.role == "parameters" and b.shape)

    @cached_property
    def kinds(self) -> Counter[str]:
        sums = Counter[str]()
        for use in self.sites:
            sums[use.site.kind] += use.site.size_bytes
        return sums


def passes_through(stack: Iterable[Frame], part_of_file: str, part_of_function: str = "") -> bool:
    return any(part_of_file in f.file and part_of_function in f.function for f in stack)
