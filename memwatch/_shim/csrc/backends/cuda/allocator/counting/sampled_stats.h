// The native allocator's figures that reach no gauge: retries, fragmentation and the limit.
//
// Reading them gets slower with every pool, so the sampler's thread does it.
#pragma once

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::sampled_stats {

// Call once CUDA is initialised. Further calls change nothing.
void start();

// Resets the native allocator's counters without losing or repeating a retry.
void reset_accumulated(DeviceIndex device);

}  // namespace memwatch::cuda::sampled_stats
