// Running out of memory with caching off: the memory fraction, and torch's error and observers.
#pragma once

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::limit {

double fraction(DeviceIndex device);
// The same, where it is not the job that asks.
double peek_at_fraction(DeviceIndex device);
void set_fraction(DeviceIndex device, double fraction);

// The native allocator knows only its own blocks, so it is given what the direct ones leave over.
void share_with_native(DeviceIndex device) noexcept;

// Room under the limit, kept from other threads while the driver is asked for it.
class Reservation {
 public:
  Reservation(DeviceIndex device, size_t size);
  Reservation(const Reservation&) = delete;
  ~Reservation();
  explicit operator bool() const { return granted_; }

 private:
  const DeviceIndex device_;
  size_t size_ = 0;
  bool granted_ = true;
};

void add_observer(caching::OutOfMemoryObserver observer);
[[noreturn]] void throw_out_of_memory(DeviceIndex device, size_t size);

}  // namespace memwatch::cuda::limit
