// Keeps each cuBLAS workspace for exactly as long as a graph may use it.
//
// torch keeps a workspace for each handle and stream, so graphs captured on one stream share the
// one that the first of them allocated. torch 2.11 never frees it, which pins that graph's pool.
// Later versions free it at any graph's reset, from under the others.
#pragma once

#include <vector>

#include "backends/cuda/allocator/graph_pools/retention.h"
#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::workspaces {

// Only a stream from torch's own pool is never destroyed, and so can be asked about at any time.
void note_stream(c10::cuda::CUDAStream stream);

// Until more is known, a capture is taken to use every workspace.
void capture_begins(const PoolKey& pool);
// The last moment at which CUDA can say which streams have joined the capture on `origin`.
void capture_is_ending(const PoolKey& pool, cudaStream_t origin);
void capture_has_ended(const PoolKey& pool);

// torch gives each thread a cuBLAS handle of its own, and so a workspace has one thread. That may
// have fetched the address for a matmul which it has yet to launch. So a workspace that any other
// thread takes out of torch's table has a claim on it, until its own is seen to be in no matmul.
struct Unused {
  void* block;
  retention::Launch launch;
};
// Call as this thread begins or ends a routing, or releases a pool.
void this_thread_is_in_no_matmul();

// Returns true if the block is a workspace. take_unused() hands it back, at once or later. This may
// be called under the lock of torch's workspace table, which all the others take.
bool take_over(void* block) noexcept;
bool holds_a_block_in(const PoolKey& pool);

// Visits each workspace in torch's table. Returns false if that is locked, perhaps by this thread.
bool for_each(const std::function<void(c10::DataPtr&)>& visit);
// From 2.15, a workspace lasts for one matmul and is in no table. Only the code that asks for the
// block tells it from a tensor.
bool are_allocated_by(const void* return_address);

void pool_has_died(const PoolKey& pool);
// Takes this thread's workspaces in dead pools out of torch's table, if no graph can use them.
void evict_unused();
// Blocks for the caller to free: those that have left torch's table, once no graph can use them.
std::vector<Unused> take_unused();

}  // namespace memwatch::cuda::workspaces
