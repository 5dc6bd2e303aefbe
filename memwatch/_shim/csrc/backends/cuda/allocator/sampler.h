// A thread that fetches, four times a second, the figures that an allocator reports to nobody.
//
// Asking can take the allocator's lock, which is held across waits for the GPU. So neither an
// allocation nor the publisher asks.
#pragma once

#include <mutex>

#include "base/locks.h"

namespace memwatch::cuda::sampler {

// Call once CUDA is initialised. Further calls change nothing.
void start(void (*take_sample)() noexcept);
// Takes a last sample.
void stop() noexcept;

// For what must not wait for the next turn. Call it outside every allocator lock.
void sample_now() noexcept;

// No sample is taken while the result owns its lock. It gives up after a second, since a sample can
// be stuck behind a thread that waits for the GPU or the GIL.
using Turn = std::unique_lock<TimedMutex<LockRank::kSampler>>;
Turn take_turn();
bool is_on() noexcept;

}  // namespace memwatch::cuda::sampler
