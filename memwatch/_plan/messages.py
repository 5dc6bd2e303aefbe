"""What the planner asks of a job, and what the job answers."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from memwatch._errors import MemwatchError

CHECKPOINTING = "checkpointing"
AUTOCAST = "autocast"
BF16_WEIGHTS = "bf16 weights"
FUSED_OPTIMIZER = "fused optimizer"
EIGHT_BIT_OPTIMIZER = "8-bit optimizer"
CHUNKED_LOSS = "chunked loss"
SHARDING = "sharding"

TRAINER, LIGHTNING, PLAIN_LOOP = "the Trainer", "Lightning", "a plain loop"


class Shape(NamedTuple):
    batch: int
    length: int | None = None  # None leaves the inputs as long as they are

    def __str__(self) -> str:
        return f"batch {self.batch:,}" + (f" and length {self.length:,}" if self.length else "")


class Probe(NamedTuple):
    """One step to record."""

    shape: Shape
    changes: tuple[str, ...] = ()
    is_compiled: bool = False  # otherwise torch.compile does nothing
    measures_updates: bool = False
    sample: int = 0  # which of the job's batches to cut or stretch to the shape


class Gpu(NamedTuple):
    """An accelerator's memory, as the job found it."""

    total_bytes: int
    outside_bytes: int  # the context, other libraries and other processes
    fraction_bytes: int | None  # the job's own limit on torch
    is_expandable: bool = False
    fraction_counts_gaps: bool = True  # or only what is allocated

    @property
    def room_bytes(self) -> int:
        """What torch can have."""
        return min(self.total_bytes - self.outside_bytes, self.fraction_bytes or self.total_bytes)


class Weight(NamedTuple):
    size_bytes: int
    is_trained: bool
    unit: int  # which repeated block has it, from 1, or 0 for the rest of the model


@dataclass(frozen=True)
class Job:
    device: str
    gpu: Gpu | None  # None on the host
    shape: Shape  # its own, with the longest length that was seen
    lengths: tuple[int, ...]  # of each batch that was read
    was_read_whole: bool
    setup_peak_bytes: int  # before the first batch
    weight_bytes: int
    changes: tuple[str, ...]  # those that the model's structure allows
    blocks: str  # the repeated blocks, in words
    library: str
    optimizer: str
    ranks: int = 1
    is_from_transformers: bool = False
    has_adapters: bool = False  # peft's
    is_sharded: bool = False
    is_replicated: bool = False  # by DistributedDataParallel, which has buckets for the gradients
    has_bucket_views: bool = False
    notes: tuple[str, ...] = ()
    guesses: tuple[str, ...] = ()  # about its batches, in words
    joins_samples: bool = False  # into one row, so that a larger batch is a longer one


class Site(NamedTuple):
    line: str
    module: str
    phase: str


class Event(Enum):
    """Each but the last comes with a number."""

    ALLOCATE = 0  # a block
    FREE = 1
    FREE_EARLIER = 2  # the block of that number in the step before
    UPDATE = 3  # an optimizer
    END_OF_BACKWARD = 4


class Update(NamedTuple):
    """An optimizer's step. Its events are numbers of blocks, from 1, which a free has negated."""

    sizes: list[int]
    first: list[int]  # which makes the state
    later: list[int]
    state_elements: list[int]  # of each tensor in the state
    is_computed: bool = False  # from one parameter at a time, since the whole state did not fit


class Loss(NamedTuple):
    """The input of the widest cross-entropy."""

    positions: int
    classes: int
    head_gradient_bytes: int


@dataclass
class Recording:
    """One step, which stands for every step of its shape but for the optimizers' updates."""

    shape: Shape
    sizes: list[int]  # as requested, for each block that the step allocated
    sites: list[Site]
    events: list[tuple[Event, int]]
    weights: list[Weight] = field(default_factory=list)
    older_bytes: int = 0  # of all else that the job had before its first step
    # What an earlier step has left for good, such as a library's workspace, and where.
    lasting: list[tuple[int, Site]] = field(default_factory=list)
    gradients: dict[int, int] = field(default_factory=dict)  # each one's block, and Weight.unit
    # By "" for the job's own optimizers, and by FUSED_OPTIMIZER. Each list is by Event.UPDATE.
    updates: dict[str, list[Update]] = field(default_factory=dict)
    kept_bytes: int = 0  # of the step before, which this one did not free
    spare_bytes: int | None = None  # at its real peak, on a GPU
    autocast: str = ""  # its dtype
    would_compile: bool = False
    loss: Loss | None = None
    # The elements of all modules' first arguments, by their shapes. Not for compiled code.
    inputs: dict[tuple[int, ...], int] = field(default_factory=dict)
    given_shapes: set[tuple[int, ...]] = field(default_factory=set)  # of those with no gradient


class Failure(NamedTuple):
    """Why a probe was not recorded."""

    reason: str
    is_out_of_memory: bool = False


class Ending(NamedTuple):
    """A job's last message. With neither field, it has come to its own end."""

    failure: Failure | None = None
    refusal: str = ""  # why no probe of it will be of use


class CannotPlanError(MemwatchError):
    """Its message says why, and what is known all the same."""
