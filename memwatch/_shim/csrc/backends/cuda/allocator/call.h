// What this thread has asked of the native allocator.
//
// The allocator's gauges report totals, and name no device, pool or block. But they run on the
// calling thread, so they learn those from here, and leave the block's true size in return.
#pragma once

#include <utility>

#include "backends/cuda/torch/native.h"
#include "core/ledger.h"

namespace memwatch::cuda {

// What the native allocator rounds sizes up to.
constexpr int64_t kGranuleBytes = 512;

class Call {
 public:
  enum Kind : uint8_t { kAllocate, kFree, kEmptyCache };
  static constexpr DeviceIndex kAnyDevice = -1;

  // Calls nest. The native allocator can free blocks in the middle of an allocation, and torch's
  // memory history runs Python, and so its garbage collector, in the middle of either.
  Call(Kind of_kind, DeviceIndex on_device) noexcept
      : kind(of_kind),
        device(on_device),
        slot_(&this_thread().innermost),
        outer_(std::exchange(*slot_, this)) {}
  Call(const Call&) = delete;
  ~Call() { *slot_ = outer_; }

  struct Thread {
    Call* innermost;
    // An ordinary free is a tail call, and so has no Call. This is its block, until it is reported.
    // Any free within that one gets a Call.
    const void* freeing;
  };
  static Thread& this_thread() noexcept {
    Thread* own = &this_thread_;
    asm("" : "+r"(own));  // or the compiler would look the thread-local up at each use
    return *own;
  }

  // If there is one, this thread may hold the native allocator's lock.
  static Call* innermost() noexcept { return this_thread_.innermost; }

  const Kind kind;
  const DeviceIndex device;
  Subject subject = Subject::kUnlisted;
  Charge charge;
  const void* address = nullptr;  // of the block that is being freed
  PoolId pool = kNoPool;
  int64_t size = 0;

 private:
  static inline thread_local Thread this_thread_{};
  Call** slot_;
  Call* outer_;
};

}  // namespace memwatch::cuda
