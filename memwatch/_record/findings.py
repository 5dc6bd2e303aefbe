"""The facts of an OOM, as plain data. They are saved in its report, and rules reason from them.

docs/record-format.md describes how they are stored. A field that is added needs a default.
"""

from dataclasses import dataclass, field

# What a tensor is to a model or an optimizer.
PARAMETER, GRADIENT, STATE = "parameters", "gradients", "optimizer state"

# The parts of a GPU, besides those three.
OTHER_TENSORS, TENSORS, POOLS, CACHE = "other tensors", "tensors", "graph pools", "cache"
OUTSIDE, OTHERS, EITHER = "outside torch", "other processes", "outside torch or other processes"
MEM_POOLS, FREE = "memory pools", "free"  # the first is only what is idle in them

# A holder's source: where the path to its tensors starts, if not at a variable of the job's.
CALL = "a module's call"
OUTPUT = "a notebook's output"
HANDLED = "the traceback of the exception that is being handled"
STORED, LAST = "the traceback of a stored exception", "the last traceback"
TASK = "a waiting coroutine"
UNFINISHED = "an unfinished expression"
CONTEXT = "an autograd Function's ctx"
GRADIENT_GRAPH = "a gradient's own graph"
HOOK_CYCLE = "a hook's closure"
GARBAGE = "garbage"
CASTS, WORKSPACE = "autocast's cache of casts", "cuBLAS's workspace"
UNNAMED = "no variable"

# How a holder grows.
COLLECTS = "by keeping more tensors"
ENLARGES = "by replacing a tensor with a larger one"
CACHES = "by a model's calls, as a KV cache does"

# What has become of the autograd graph that a holder keeps.
CARRIED, SUPERSEDED = "it leads from step to step", "a later batch has begun"

# Activation checkpointing, where the job has asked for it.
ON, IDLE = "on", "idle"


@dataclass(frozen=True)
class Form:
    dtype: str
    shape: list[int]
    is_on_host: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


@dataclass(frozen=True)
class Line:
    place: str  # such as train.py:88
    function: str
    text: str = ""  # empty if the file cannot be read, or has changed since the job started

    def __str__(self) -> str:
        where = f"{self.place} in {self.function}"
        return f"{where}, `{self.text}`" if self.text else where


@dataclass(frozen=True)
class Origin:
    """The code that asked for some memory."""

    # The job's own innermost line, and a library's beneath it: torch's if there is no other.
    lines: list[Line] = field(default_factory=list)
    caller: Line | None = None  # the job's line that led to the first of those
    model_call: str = ""  # the place of the job's line that called the outermost module
    calls: list[str] = field(default_factory=list)  # by dotted name, such as copy.deepcopy
    package: str = ""  # of the innermost line outside torch, unless that is the job's own
    phase: str = ""
    kind: str = ""
    module: str = ""

    @property
    def place(self) -> str:
        return self.lines[0].place if self.lines else ""

    def passes_through(self, *libraries: str) -> bool:
        """Each is a package, a module or a function, by its dotted name. Any one is enough."""
        starts = tuple(f"{library}." for library in libraries)
        return any(f"{call}.".startswith(starts) for call in self.calls)

    def is_at(self, other: "Origin") -> bool:
        return (self.lines, self.caller, self.module) == (other.lines, other.caller, other.module)


@dataclass(frozen=True)
class Request:
    size_bytes: int  # 0 if it was another library that failed
    tensor_bytes: int = 0  # before the allocator rounded it up to a segment
    failed_library: str | None = None
    origin: Origin = field(default_factory=Origin)
    # torch's operators that were running, the outermost first. In backward, the node comes first.
    operators: list[str] = field(default_factory=list)
    operands: list[Form] = field(default_factory=list)
    result: Form | None = None  # where the operands and the size tell it
    is_of_a_weight: bool = False  # whether its first operand has the shape of a parameter
    is_near_softmax: bool = False  # whether the function that asked also takes a softmax
    has_fitted: bool = True  # whether like requests have, as far as is known


@dataclass(frozen=True)
class Holder:
    """Tensors that one thing keeps, and that have had the same history."""

    name: str  # in full, such as "losses[*], in main() at train.py:30"
    size_bytes: int
    variable: str = ""  # what a cure would change, such as "losses"
    source: str = ""
    # The dotted names of the classes through which the variable leads to the tensors, bases too.
    types: list[str] = field(default_factory=list)
    type: str = ""  # the innermost of those that is no plain container, or else the container
    role: str | None = None
    count: int = 1  # of tensors, or of the terms of a sum
    origin: Origin = field(default_factory=Origin)  # of most of the bytes

    only_bytes: int = 0  # that nothing else keeps
    sharer: str = ""  # what keeps most of the rest
    joint_bytes: int = 0  # that nothing but the holder and its sharer keeps
    graph_bytes: int = 0  # that autograd has saved for the tensors' backward pass
    hidden_bytes: int = 0  # of storages, beyond the views of them that it holds

    growth: str = ""
    replacements: int = 0  # how often it has been replaced by a larger one
    graph_history: str = ""
    is_awaited: bool = False  # by a backward pass that is yet to come
    was_differentiated: bool = False  # whether backward passes have been through its lines
    has_many_calls: bool = False  # whether its graphs are of several calls of the same lines
    is_weights_copy: bool = False  # plain tensors with the shapes of most of the parameters
    is_older_model: bool = False  # the code that made it has gone on to make another
    is_old: bool = False  # it was made over two steps ago
    is_in_use: bool = False  # a model that is running, or that an optimizer updates
    is_idle: bool = False  # a model that recent steps have not called
    unoptimized_bytes: int = 0  # of a model in use: weights that need gradients, in no optimizer


@dataclass(frozen=True)
class Unread:
    """Variables of one running function that its code never reads again."""

    variables: list[str]
    place: str  # the line that the function has reached
    only_bytes: int  # that nothing else keeps
    origin: Origin = field(default_factory=Origin)
    is_old_weights: bool = False  # a model or a copy of one, made over two steps ago


@dataclass(frozen=True)
class Tensors:
    """Live tensors of one form, which are no model's or optimizer's."""

    form: Form
    size_bytes: int
    each_bytes: int
    origin: Origin = field(default_factory=Origin)
    savers: list[str] = field(default_factory=list)  # the autograd nodes that have saved them
    is_pairwise: bool = False  # whether it pairs each row of one live tensor with each of another


@dataclass(frozen=True)
class Progress:
    """How far a forward pass got through a model's layers."""

    layer: int  # from 1
    layers: int
    needed_bytes: int | None = None  # in all, by the last layer, if the layers are alike


@dataclass(frozen=True)
class Job:
    has_grad_mode: bool = False  # on the thread that asked
    is_on_main_thread: bool = True
    mode: str = ""  # the model's: train or eval
    has_run_backward: bool = False
    has_stepped: bool = False
    awaits_backward: bool = False  # whether a backward pass will go through what is computed
    may_train: bool = True  # False only where the facts show that none will
    checkpointing: str = ""
    weights_dtype: str = ""
    frozen_bytes: int = 0  # of weights that need no gradient, without deep copies
    trainable_bytes: int = 0
    spent_gradient_bytes: int = 0  # that an optimizer has already applied
    vocabulary: int = 0  # the height of a tall matrix that is not in every layer
    batch: int = 0  # the first dimension of the model's input
    progress: Progress | None = None
    threads: int = 1  # that are running the function that asked
    threads_bytes: int = 0  # that those threads' calls have allocated, and still hold
    # Libraries' switches that this model and version take and the job has not set, each with the
    # words for its setting.
    switches: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Trend:
    # What this step's lines hold, what as many blocks took before, and the request's mean.
    step_bytes: int = 0
    usual_step_bytes: int = 0
    usual_request_bytes: int = 0
    floor_rise_bytes: int = 0  # the largest steady rise that leads up to the OOM, however quick
    repeated_bytes: int = 0  # of lines that have many blocks alive
    # As `memwatch top` would say.
    leak_bytes: int = 0
    leak_bytes_per_minute: int = 0


@dataclass(frozen=True)
class Cache:
    """The free bytes in torch's segments."""

    idle_bytes: int = 0  # in segments with no live block
    usable_bytes: int = 0  # that the request could have had, but for the memory fraction
    other_streams: int = 0
    other_streams_bytes: int = 0
    pins: dict[str, int] = field(default_factory=dict)  # by the line whose blocks pin the segment
    expandable_bytes: int = 0  # that expandable segments would free, if they would harm nothing
    variable: str = "PYTORCH_ALLOC_CONF"  # which turns them on
    ignored_variable: str | None = None  # one that asks for them in vain


@dataclass(frozen=True)
class Gpu:
    ceiling_bytes: int  # its capacity, or what the memory fraction allows
    spare_bytes: int  # what could still have been reserved
    tensor_bytes: int
    parts: dict[str, int]
    is_limited: bool = False  # by the fraction, sooner than by the GPU
    kinds: dict[str, int] = field(default_factory=dict)  # the profile's; empty with profiles off
    kept_bytes: int = 0  # of the activations in `kinds`, those that have outlived their steps
    cache: Cache = field(default_factory=Cache)
    context_bytes: int = 0
    libraries: dict[str, int] = field(default_factory=dict)
    silent_libraries: list[str] = field(default_factory=list)
    outside: dict[str, int] = field(default_factory=dict)  # `libraries`, the context and the rest
    outside_lines: dict[str, str] = field(default_factory=dict)  # the line that took each
    neighbours: dict[str, int] = field(default_factory=dict)
    other_ranks: dict[str, int] = field(default_factory=dict)  # of this job, on this GPU


@dataclass(frozen=True)
class Findings:
    request: Request
    gpu: Gpu
    job: Job = field(default_factory=Job)
    trend: Trend = field(default_factory=Trend)
    # Each list has the largest first.
    holders: list[Holder] = field(default_factory=list)
    tensors: list[Tensors] = field(default_factory=list)
    unread: Unread | None = None
    line_texts: dict[str, str] = field(default_factory=dict)  # of the lines that hold the most
    was_searched: bool = True  # to the end, autograd's graphs included

    @property
    def lacking_bytes(self) -> int:
        """For this one request."""
        return max(0, self.request.size_bytes - self.gpu.spare_bytes)
