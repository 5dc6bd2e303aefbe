// What a block is charged to, for as long as it lives.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/labels.h"

namespace memwatch {

using SiteId = uint16_t;
constexpr SiteId kNoSite = 0;

// A smaller block is charged to its site with a chance of its size in this, and then counts as
// this.
constexpr int64_t kSamplingBytes = 64 << 10;

struct alignas(8) Charge {  // so that it is copied in one piece
  Account account = kNoAccount;
  SiteId site = kNoSite;
  bool is_sampled = false;
  bool scales = false;  // with the batch, as what a forward or backward pass makes does

  // What a block of that size stands for. Both are negative for a free.
  int64_t weight_of(int64_t bytes) const noexcept {
    if (!is_sampled || bytes == 0) return bytes;
    return bytes > 0 ? std::max(bytes, kSamplingBytes) : std::min(bytes, -kSamplingBytes);
  }

  explicit operator bool() const noexcept { return account != kNoAccount || site != kNoSite; }
};

// As in memwatch/_settings.py.
enum class ProfileMode { kOff, kSampled, kExact };
inline std::atomic<ProfileMode> profile_mode{ProfileMode::kOff};

}  // namespace memwatch
