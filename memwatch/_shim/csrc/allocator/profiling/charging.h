// Decides what each new block is charged to, on the CPU and on CUDA alike.
#pragma once

#include <pthread.h>

#include <chrono>

#include "allocator/profiling/site_finder.h"
#include "core/ledger.h"

namespace memwatch::charging {

// Says whose step this thread is in. Returns the earlier one, which the step's end must put back.
sites::TextId set_optimizer(sites::TextId optimizer) noexcept;

// While someone else looks at the job's tensors, and so keeps them alive, the job must not need
// more memory. Allocations then wait, for at most that long. Zero lets them go.
void pause_for(std::chrono::nanoseconds longest) noexcept;
// Until this is called a backward pass runs on, so that its caller can be paused after it.
void pause_backward_too() noexcept;
bool is_thread_paused(pthread_t thread) noexcept;

// Whether for_new_block() would do anything.
bool is_needed() noexcept;

// Call just before allocating. `granule` is what the allocator rounds sizes up to.
Charge for_new_block(site_finder::Request request, int64_t granule) noexcept;

// For an OOM, while this thread's request has not returned. Sets `bytes` if there is a site.
SiteId site_of_last_request(int64_t& bytes) noexcept;

// For memory that this thread is taking outside the allocator. kNoSite if profiles are off.
SiteId site_of_this_thread() noexcept;

}  // namespace memwatch::charging
