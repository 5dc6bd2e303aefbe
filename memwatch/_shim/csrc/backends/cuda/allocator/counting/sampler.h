// Fetches the figures that torch's allocator reports to nobody: retries, fragmentation, the limit.
//
// Asking takes the allocator's lock, which is held across waits for the GPU, and gets slower with
// every pool. So it is done on a thread of its own, never by an allocation or by the publisher.
#pragma once

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::sampler {

// Call once CUDA is initialised. Further calls change nothing.
void start();
// Takes a last sample.
void stop() noexcept;

// For what must not wait for the next turn. Call it outside every allocator lock.
void sample_now() noexcept;

// Resets the native allocator's counters without losing or repeating a retry.
void reset_accumulated(DeviceIndex device);

}  // namespace memwatch::cuda::sampler
