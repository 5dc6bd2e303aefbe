// Feeds the ledgers from torch's caching allocator.
//
// The allocator reports its exact totals to two gauges at every change, under the device's lock,
// but does not say which device changed. Its trace does, at a third of an allocation's cost. Most
// processes use one GPU, so the trace is attached only when a second one comes into play.
#pragma once

#include <atomic>
#include <cstddef>

namespace memwatch::cuda::counter {

// Call once. Throws, with a message for the user, if it cannot count.
void start();

// Call after the native allocator's init().
void devices_are_ready();

// Only the trace says which block a total has changed by, which charging needs.
void need_addresses();

// Call outside every allocator lock.
void count_oom(int device, size_t size, size_t free_bytes);

// Call for each OOM that the native allocator throws. Under throw_on_cudamalloc_oom it calls no
// observer on the allocating thread.
void count_oom_if_unobserved(size_t size) noexcept;

extern std::atomic<bool> device_matters;
void note_current_device();

// Call outside the native allocator's locks, before anything that may allocate from it.
inline void before_allocation() {
  if (device_matters.load(std::memory_order_acquire)) note_current_device();
}

}  // namespace memwatch::cuda::counter
