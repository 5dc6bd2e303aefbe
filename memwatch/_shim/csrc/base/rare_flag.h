// A flag that is off in most jobs, and for which an allocation or a free must take more care.
//
// Each is a bit of one word, so that the common path rules out all of them with one test.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/branches.h"

namespace memwatch {

// Define one as a global, or within one. There is room for 64.
class RareFlag {
 public:
  RareFlag() = default;
  RareFlag(const RareFlag&) = delete;

  static bool any() noexcept { return unlikely(word_.load(std::memory_order_relaxed) != 0); }

  operator bool() const noexcept { return (word_.load() & bit_) != 0; }
  void operator=(bool is_on) noexcept { is_on ? word_ |= bit_ : word_ &= ~bit_; }

 private:
  static inline std::atomic<uint64_t> word_{0};
  static inline int count_ = 0;
  const uint64_t bit_ = uint64_t{1} << count_++;
};

}  // namespace memwatch
