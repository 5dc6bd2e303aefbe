// What one device's ledger knows of optimizer steps. The ledger's lock guards it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace memwatch {

// Over all of the process's optimizers.
inline std::atomic<int64_t> finished_steps{0};

// The most that forward and backward passes have held at once, and what else was allocated then.
// The first step is left out, since it has no optimizer state yet.
struct BatchBytes {
  int64_t scaling = 0, fixed = 0;
};

class Steps {
 public:
  // The device's count of allocations when each of the last two steps ended, the later first.
  using Ends = std::array<int64_t, 2>;

  // Call before an allocation is counted, and before reading.
  void catch_up(int64_t allocations) noexcept {
    const int64_t finished = finished_steps.load(std::memory_order_relaxed);
    if (finished == finished_) return;
    ends_ = {allocations, finished - finished_ > 1 ? allocations : ends_[0]};
    if (finished_ == 0) batch_ = {};
    finished_ = finished;
  }

  void add_scaling(int64_t bytes) noexcept { scaling_bytes_ += bytes; }

  // Near its high, so that gradients which are accumulated over like batches are among the fixed.
  void note_level(int64_t allocated_bytes) noexcept {
    if (8 * scaling_bytes_ < 7 * batch_.scaling) return;
    batch_.scaling = std::max(batch_.scaling, scaling_bytes_);
    batch_.fixed = std::max(batch_.fixed, allocated_bytes - scaling_bytes_);
  }

  Ends ends() const noexcept { return ends_; }
  BatchBytes batch() const noexcept { return finished_ >= 2 ? batch_ : BatchBytes{}; }

 private:
  int64_t finished_ = 0, scaling_bytes_ = 0;
  BatchBytes batch_;
  Ends ends_{};
};

}  // namespace memwatch
