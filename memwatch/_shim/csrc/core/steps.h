// What one ledger knows of the job's steps. The ledger's lock guards it.
//
// memwatch/_runtime/steps.py defines a step, and says when one has ended.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace memwatch {

inline std::atomic<int64_t> finished_steps{0};

// The most bytes that have grown with the batch at once, and what else was allocated then. The
// first step is left out, since it has no optimizer state yet.
struct BatchBytes {
  int64_t scaling = 0, fixed = 0;
};

class Steps {
 public:
  // The ledger's count of allocations when each of the last two steps ended, the later first.
  using Ends = std::array<int64_t, 2>;

  // `was_counted` means that the step's end had been announced too soon, and now moves.
  void end(int64_t allocations, bool was_counted) noexcept {
    if (finished_steps <= 1) {
      ends_ = {};
      batch_ = {};
    }
    if (!was_counted) ends_[1] = ends_[0];
    ends_[0] = allocations;
  }

  // Any level near the highest counts, so that gradients which are accumulated over like batches
  // are among the fixed bytes.
  void note_level(int64_t allocated_bytes, int64_t scaling_bytes) noexcept {
    if (8 * scaling_bytes < 7 * batch_.scaling) return;
    batch_.scaling = std::max(batch_.scaling, scaling_bytes);
    batch_.fixed = std::max(batch_.fixed, allocated_bytes - scaling_bytes);
  }

  Ends ends() const noexcept { return ends_; }
  BatchBytes batch() const noexcept { return finished_steps >= 2 ? batch_ : BatchBytes{}; }

 private:
  BatchBytes batch_;
  Ends ends_{};
};

}  // namespace memwatch
