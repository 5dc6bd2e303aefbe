// The lowest allocated bytes over stretches of 1, 16, 256 and more allocations: the last 64 of
// each.
//
// A leak that fills the GPU in a second shows in these as clearly as one that takes a week.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/branches.h"

namespace memwatch {

class Floors {
 public:
  static constexpr int kScales = 7;
  static constexpr int kKept = 64;
  // For each scale, the oldest first, after -1 for each that has not happened.
  using Table = std::array<std::array<int64_t, kKept>, kScales>;

  // The level just before an allocation, which is where every low is.
  void add(int64_t bytes, int scale = 0) noexcept {
    rings_[scale][counts_[scale]++ % kKept] = bytes;
    if (unlikely(counts_[scale] % kStep == 0) && scale + 1 < kScales) end_stretch(scale);
  }

  void fill(Table& table) const noexcept {
    for (int scale = 0; scale < kScales; ++scale) {
      for (uint64_t i = 0; i < kKept; ++i) {
        const bool has_happened = counts_[scale] + i >= kKept;
        table[scale][i] = has_happened ? rings_[scale][(counts_[scale] + i) % kKept] : -1;
      }
    }
  }

 private:
  static constexpr int kStep = 16;

  [[gnu::noinline]] void end_stretch(int scale) noexcept {
    const auto stretch = rings_[scale].begin() + (counts_[scale] - kStep) % kKept;
    add(*std::min_element(stretch, stretch + kStep), scale + 1);
  }

  std::array<uint64_t, kScales> counts_{};
  Table rings_;  // left unset, so that an unused device's pages are never touched
};

}  // namespace memwatch
