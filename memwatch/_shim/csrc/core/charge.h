// What a block is charged to, for as long as the block lives.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace memwatch {

using SiteId = uint16_t;
constexpr SiteId kNoSite = 0;

// A smaller block is charged with a chance of its size in kSamplingBytes, and then counts as
// kSamplingBytes.
constexpr int64_t kSamplingBytes = 64 << 10;

struct Charge {
  SiteId site = kNoSite;
  bool is_sampled = false;
  uint32_t thread = 0;  // that is allocating the block. It is not kept for the free.
  int64_t birth = 0;  // the ledger's count of allocations, which it fills in as it lists the block

  // The bytes that a block of that size stands for.
  int64_t weight_of(int64_t bytes) const noexcept {
    return is_sampled ? std::max(bytes, kSamplingBytes) : bytes;
  }

  explicit operator bool() const noexcept { return site != kNoSite; }
};

// As in memwatch/_settings.py.
enum class ProfileMode { kOff, kSampled, kExact };
inline std::atomic<ProfileMode> profile_mode{ProfileMode::kOff};

}  // namespace memwatch
