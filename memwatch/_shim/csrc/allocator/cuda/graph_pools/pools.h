// Follows torch's private pools, counts those of graphs, and gives dead ones back to the driver.
#pragma once

#include <atomic>

#include "torch/cuda/native.h"

namespace memwatch::cuda::pools {

// For a late start: counts the pools that torch has already.
void adopt_existing();
bool any_live_blocks();
// False until the job has its first pool.
extern std::atomic<bool> are_followed;

// Pools from before this call are never released, since nobody saw what their graphs use.
void start_releasing();
extern std::atomic<bool> releasing;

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

// torch asserts if a handle is used again while its dead pool still has memory. Where that is the
// shim's doing, the handle is moved on to a new pool.
void move_handle_on(const PoolKey& handle);
PoolKey pool_of(DeviceIndex device, MempoolId_t handle);
MempoolId_t handle_of(DeviceIndex device, MempoolId_t pool);

extern std::atomic<bool> release_is_due;
// Call outside the native allocator's locks. Whatever cannot be released yet stays due.
void release_due() noexcept;

}  // namespace memwatch::cuda::pools
