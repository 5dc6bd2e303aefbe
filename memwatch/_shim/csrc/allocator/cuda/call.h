// What this thread has asked of the native allocator.
//
// The allocator's gauges report totals, and name no device, pool or block. But they run on the
// calling thread, so they learn those from here, and leave the block's true size in return.
#pragma once

#include <atomic>

#include "core/ledger.h"
#include "torch/cuda/native.h"

namespace memwatch::cuda {

class Call {
 public:
  enum Kind : uint8_t { kAllocate, kFree, kEmptyCache };
  static constexpr DeviceIndex kAnyDevice = -1;

  // The native allocator can free blocks in the middle of an allocation, so calls nest.
  Call(Kind of_kind, DeviceIndex on_device, Subject about = Subject::kUnlisted) noexcept
      : kind(of_kind), device(on_device), subject(about), slot_(&innermost_) {
    asm("" : "+r"(slot_));  // or the compiler would look the thread-local up a second time
    outer_ = std::exchange(*slot_, this);
  }
  Call(const Call&) = delete;
  ~Call() { *slot_ = outer_; }

  // If there is one, this thread may hold the native allocator's lock.
  static Call* innermost() noexcept { return innermost_; }

  void is_in(const PoolId& id) noexcept { pool = id, subject = Subject::kInPool; }

  const Kind kind;
  const DeviceIndex device;
  Subject subject;
  PoolId pool = kNoPool;
  int64_t size = 0;

 private:
  static inline thread_local Call* innermost_ = nullptr;
  Call** slot_;
  Call* outer_;
};

// Set for good once a pool, a second device or a listed block comes into play. Until then, a free
// needs no Call.
inline std::atomic<bool> frees_need_a_call{false};

}  // namespace memwatch::cuda
