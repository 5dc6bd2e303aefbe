// The graphs that live, and when each was captured.
//
// A graph can only have learnt the address of a block that was alive during its capture. Nothing
// says which of those it did use, so it is taken to use them all.
#pragma once

#include <cstdint>

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::graphs {

// A logical clock, which moves on whenever a capture begins or ends.
using Tick = uint64_t;
Tick now() noexcept;

void capture_begins(const PoolKey& pool, cudaStream_t stream);
void capture_has_ended(const PoolKey& pool, cudaStream_t stream);

// Whether a living graph of another pool was being captured at any time in this span.
bool overlap(const PoolKey& pool, Tick born, Tick died);

// The allocator hears that a pool has lost a reference, but not whose it was. So Python names the
// graph that is being captured on `stream`, and says when it goes: just before the reference does,
// or in a destructor just after. A graph with no name lives as long as its pool.
using Name = uintptr_t;
void name(cudaStream_t stream, Name name);
// Returns whether it has gone already.
bool is_going(Name name);
void reference_dropped(const PoolKey& pool, bool was_last);

}  // namespace memwatch::cuda::graphs
