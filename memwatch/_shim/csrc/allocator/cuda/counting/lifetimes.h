// When memory goes back: the shim's one deleter, and the work that waits for a capture to end.
#pragma once

#include <functional>

#include "allocator/cuda/graph_pools/graphs.h"
#include "torch/cuda/native.h"

namespace memwatch::cuda::lifetimes {

// Frees any block. Inductor compares each block's deleter with raw_deleter(), so once the shim
// needs to see some blocks freed, all of them must carry this.
void free_block(void* block);

// Gives a block of the native allocator that deleter, if blocks are to carry it.
void adopt(c10::DataPtr& block) noexcept;

// The native allocator can free blocks, under its lock, in the middle of an allocation.
class InsideNative {
 public:
  InsideNative() noexcept;
  InsideNative(const InsideNative&) = delete;
  ~InsideNative();

 private:
  int* depth_;
};

void begin_routing(const PoolKey& pool, std::function<bool(cudaStream_t)> filter);
void end_routing(const PoolKey& pool);
void release_reference(const PoolKey& pool);

// Called from Python just before torch ends the capture on the current stream, and if that raises.
void capture_is_ending(graphs::Name graph) noexcept;
void capture_has_failed();
// Called from Python as that graph is reset or destroyed.
void graph_is_going(graphs::Name graph) noexcept;

// Finishes the frees and releases that have been waiting, if they can be made now.
void give_back_what_is_due() noexcept;

// Also notes captures that have ended. That takes the lock of torch's workspace table, which torch
// may hold as it allocates or frees.
void catch_up();

// A forked child cannot use CUDA, and may have inherited any of the shim's locks held.
void after_fork_in_child() noexcept;

}  // namespace memwatch::cuda::lifetimes
