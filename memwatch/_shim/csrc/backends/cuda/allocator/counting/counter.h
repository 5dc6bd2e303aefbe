// Feeds the ledgers from torch's caching allocator, which reports its exact totals to two gauges at
// every change, under the device's lock. The thread's Call says what each report is about.
#pragma once

#include <c10/cuda/CUDAFunctions.h>

#include <atomic>

#include "backends/cuda/allocator/call.h"

namespace memwatch::cuda::counter {

// Call once, before CUDA is in use. Throws, with a message for the user, if it cannot count.
void start();
// Call after the native allocator's init().
void devices_are_ready();

struct Devices {
  std::atomic<DeviceIndex> count{0};  // in view
  RareFlag several_are_used;
  // The first to be used. A block that no ledger lists is on this one.
  std::atomic<DeviceIndex> home{Call::kAnyDevice};
};
inline Devices devices;

void note_device(DeviceIndex device) noexcept;

inline DeviceIndex device_for_allocation() noexcept {
  DeviceIndex device = 0;
  if (devices.count.load(std::memory_order_relaxed) > 1 &&
      likely(c10::cuda::GetDevice(&device) == cudaSuccess) &&
      unlikely(device != devices.home.load(std::memory_order_relaxed))) {
    note_device(device);
  }
  return device;
}

}  // namespace memwatch::cuda::counter
