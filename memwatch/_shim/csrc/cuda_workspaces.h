// Keeps each cuBLAS workspace for exactly as long as a graph may use it.
//
// torch keeps a workspace for each handle and stream, so graphs captured on one stream share the
// one that the first of them allocated. torch 2.11 never frees it, which pins that graph's pool.
// Later versions free it at any graph's reset, from under the others.
#pragma once

#include <atomic>
#include <vector>

#include "cuda_native.h"

namespace memwatch::cuda::workspaces {

// Only a stream from torch's own pool is never destroyed, and so can be asked about at any time.
void note_stream(c10::cuda::CUDAStream stream);

// Until more is known, a capture is taken to use every workspace.
void capture_begins(const PoolKey& pool);
// The last moment at which CUDA can say which streams have joined the capture on `origin`.
void capture_is_ending(const PoolKey& pool, cudaStream_t origin);
void capture_has_ended(const PoolKey& pool);

// Call for each allocation outside a pool. Its thread may be about to launch a matmul on that
// stream, having fetched the workspace's address, so for a moment no other thread may free that.
void note_eager_work(cudaStream_t stream) noexcept;
// Whether take_unused() will have more once that moment has passed.
extern std::atomic<bool> any_waiting;

// Returns true if the block must not be freed yet; take_unused() hands it back later. This may be
// called under the lock of torch's workspace table, which all the others take.
bool hold_back(void* block) noexcept;
bool holds_a_block_in(const PoolKey& pool);

// Tells the watches of tests that these blocks are no test's. Returns false if torch's table is
// locked, perhaps by this very thread.
bool excuse_all();
// From 2.15, a workspace lasts for one matmul and is in no table. Only the code that asks for the
// block tells it from a tensor.
bool are_allocated_by(const void* return_address);

void pool_has_died(const PoolKey& pool);
// Blocks for the caller to free: those held back, and with `evict` those in dead pools that torch
// still lists, once no graph can use them.
std::vector<void*> take_unused(bool evict);

}  // namespace memwatch::cuda::workspaces
