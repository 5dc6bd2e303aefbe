// What this thread has asked of the native allocator.
//
// The allocator's gauges report totals, and name no device, pool or block. But they run on the
// calling thread, so they learn those from here, and leave the block's true size in return.
#pragma once

#include <atomic>

#include "core/ledger.h"
#include "torch/cuda/native.h"

namespace memwatch::cuda {

// What the native allocator rounds sizes up to.
constexpr int64_t kGranuleBytes = 512;

class Call {
 public:
  enum Kind : uint8_t { kAllocate, kFree, kEmptyCache };
  static constexpr DeviceIndex kAnyDevice = -1;

  // The native allocator can free blocks in the middle of an allocation, so calls nest.
  Call(Kind of_kind, DeviceIndex on_device) noexcept
      : kind(of_kind), device(on_device), slot_(&innermost_) {
    asm("" : "+r"(slot_));  // or the compiler would look the thread-local up a second time
    outer_ = std::exchange(*slot_, this);
  }
  Call(const Call&) = delete;
  ~Call() {
    *slot_ = outer_;
    if (is_special()) special_count_.fetch_sub(1, std::memory_order_relaxed);
  }

  // If there is one, this thread may hold the native allocator's lock.
  static Call* innermost() noexcept { return innermost_; }

  // An ordinary call is for an unlisted block on the home device. While no other kind is under way
  // on any thread, a report needs no thread-local.
  static bool any_is_special() noexcept { return special_count_.load(std::memory_order_relaxed); }
  bool is_special() const noexcept { return subject != Subject::kUnlisted; }
  void is_about(Subject listed) noexcept {
    if (!is_special()) special_count_.fetch_add(1, std::memory_order_relaxed);
    subject = listed;
  }

  const Kind kind;
  const DeviceIndex device;
  Subject subject = Subject::kUnlisted;
  Charge charge;
  PoolId pool = kNoPool;
  int64_t size = 0;

 private:
  static inline thread_local Call* innermost_ = nullptr;
  static inline std::atomic<int> special_count_{0};
  Call** slot_;
  Call* outer_;
};

// Set for good once a pool, a second device or a listed block comes into play. Until then, a free
// goes straight to the native allocator.
inline std::atomic<bool> frees_are_checked{false};

}  // namespace memwatch::cuda
