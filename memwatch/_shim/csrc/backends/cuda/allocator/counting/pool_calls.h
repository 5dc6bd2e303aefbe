// What the shim does at each step in the life of a pool or a graph.
#pragma once

#include <functional>

#include "backends/cuda/allocator/graph_pools/graphs.h"

namespace memwatch::cuda::pool_calls {

// For beginAllocateToPool, endAllocateToPool, createOrIncrefPool and releasePool.
void begin_routing(const PoolKey& pool, std::function<bool(cudaStream_t)> filter);
void end_routing(const PoolKey& pool);
void take_reference(const PoolKey& pool, PoolAllocator allocator);
void release_reference(const PoolKey& pool);

// Called from Python just before torch ends the capture on the current stream, and if that raises.
void capture_is_ending(graphs::Name graph) noexcept;
void capture_has_failed();
// Called from Python as that graph is reset or destroyed.
void graph_is_going(graphs::Name graph) noexcept;

// Notes the captures that have ended, and gives back what has waited for them. That takes the lock
// of torch's workspace table, which torch may hold as it allocates or frees.
void catch_up();

}  // namespace memwatch::cuda::pool_calls
