// Keeps count of torch's private pools, and gives the dead pools of graphs back to the driver.
//
// A pool is dead once torch holds no reference to it, which for a graph's is after its last graph.
#pragma once

#include <atomic>

#include "backends/cuda/allocator/call.h"

namespace memwatch::cuda::pools {

struct Flags {
  std::atomic<bool> any_exists{false};  // or has existed
  std::atomic<bool> releasing{false};
  RareFlag release_is_due;
  RareFlag bytes_are_stale;
};
inline Flags flags;

// Pools from before this call are never released, since nobody saw what their graphs use.
void start_releasing();
// For a late start: counts the pools that torch has already.
void adopt(const std::vector<caching::SegmentInfo>& segments);
bool any_live_blocks();

// Lists a new block in its ledger, and counts it in its pool if it has one.
void list(DeviceIndex device, const void* address, Block block) noexcept;
// For an unlisted block of a pool, once it has been parked or the native allocator has it back.
void block_was_freed(DeviceIndex device, const Block& block);
// After torch has allocated blocks in a pool by itself, from a checkpoint.
void list_missing_blocks(DeviceIndex device);

// From the gauge of reserved bytes. Where the Call does not say which device or pool has lost a
// segment, the bytes become stale.
void reserved_bytes_changed(DeviceIndex device, int64_t total, const Call* call) noexcept;
// From the trace, which does say.
void resize(const PoolKey& pool, int64_t change, bool is_mapping) noexcept;
// Reads stale bytes afresh from torch's snapshot. Call it outside the native allocator's locks.
void reconcile();
// The native allocator's emptyCache(), with the count kept right.
void empty_cache(MempoolId_t pool);

// Call after the native allocator has taken a reference. A pool is the user's if a MemPool takes
// the first one, and otherwise a graph's, even if the job fills it before it captures anything.
void reference_taken(const PoolKey& pool, bool by_mem_pool);
// Call after the native allocator has dropped one. Returns whether it was the last.
bool reference_dropped(const PoolKey& pool);

// Inductor checkpoints its pool, and a replay's outputs then point into it without owning a block.
// They outlive the graphs, and nothing says when they die, so the pool is left to empty_cache().
void never_release(const PoolKey& pool);

// Call when a claim on a freed block may have expired.
void look_again_at_claims();
bool is_kept_for_a_claim(const PoolKey& pool);

// Call outside the native allocator's locks. Whatever cannot be released yet stays due.
void release_due() noexcept;

}  // namespace memwatch::cuda::pools
