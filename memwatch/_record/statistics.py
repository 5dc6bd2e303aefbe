"""Each statistic is declared here. The C++ structs, the record and the metrics follow from it."""

from typing import Literal, NamedTuple


class Statistic(NamedTuple):
    name: str
    # A level means nothing once its process has ended; peaks and counters still do.
    kind: Literal["level", "peak", "counter"]
    meaning: str


# The fields of a snapshot.
SNAPSHOT_STATISTICS = (
    Statistic("allocated_bytes", "level", "Memory held by live tensors and workspaces."),
    Statistic("reserved_bytes", "level", "Memory held by torch's allocator, its cache included."),
    Statistic("peak_allocated_bytes", "peak", "Highest allocated bytes since counting began."),
    Statistic("peak_reserved_bytes", "peak", "Highest reserved bytes since counting began."),
    Statistic("graph_pool_bytes", "level", "Reserved memory in the pools of CUDA graphs."),
    Statistic("graph_pool_released_bytes", "counter", "Pool memory that memwatch gave back."),
    Statistic("allocations", "counter", "Allocations served."),
    Statistic("ooms", "counter", "Allocations that failed for lack of memory."),
)
# What only the record has.
DETAIL_STATISTICS = (
    Statistic("recent_peak_allocated_bytes", "peak", "Highest allocated bytes in the last 60 s."),
    Statistic("recent_peak_reserved_bytes", "peak", "Highest reserved bytes in the last 60 s."),
    Statistic("recent_floor_allocated_bytes", "level", "Lowest allocated bytes in the last 60 s."),
    Statistic("graph_pool_requested_bytes", "level", "What live tensors in graph pools asked for."),
    Statistic("user_pool_bytes", "level", "Reserved memory in the job's own MemPools."),
    Statistic("inactive_split_bytes", "level", "Free memory inside segments that are in use."),
    Statistic("limit_bytes", "level", "What the memory fraction allows, if one is set."),
    Statistic("alloc_retries", "counter", "Allocations that had to empty the cache and try again."),
    Statistic("user_pool_requested_bytes", "level", "What live tensors in MemPools asked for."),
    Statistic("committed_bytes", "level", "All that pools hold, and the recent peak outside them."),
)
STATISTICS = SNAPSHOT_STATISTICS + DETAIL_STATISTICS

SNAPSHOT_NAMES = tuple(statistic.name for statistic in SNAPSHOT_STATISTICS)
STATISTIC_NAMES = tuple(statistic.name for statistic in STATISTICS)

# What memory can be charged to, in the order of csrc/core/labels.h.
PHASES = ("", "forward", "backward", "optimizer", "scope", "graph")

# Stands for a figure that cannot be known, wherever figures are plain integers.
UNKNOWN = -1
