// The highest and lowest levels of the last minute, from those of each short stretch within it.
#pragma once

#include <chrono>
#include <deque>
#include <functional>

#include "core/ledger.h"

namespace memwatch {

class Recent {
 public:
  using Clock = std::chrono::steady_clock;

  // A stretch counts until a minute after its end.
  void add(Clock::time_point end, const Tick& tick) {
    const Extremes& stretch = tick.extremes;
    peak_outside_pools_.add(end, tick.peak_outside_pools);
    pool_bytes_ = tick.pool_bytes;
    peak_allocated_.add(end, stretch.peak.allocated);
    peak_reserved_.add(end, stretch.peak.reserved);
    floor_allocated_.add(end, stretch.floor_allocated);
  }

  // Only after a first add().
  void fill(Details& details) const noexcept {
    details.recent_peak_allocated_bytes = peak_allocated_.best();
    details.recent_peak_reserved_bytes = peak_reserved_.best();
    details.recent_floor_allocated_bytes = floor_allocated_.best();
    details.committed_bytes = peak_outside_pools_.best() + pool_bytes_;
  }

 private:
  // Keeps only the values that no later one equals or beats, so the oldest is the best.
  template <class Beats>
  class Sliding {
   public:
    void add(Clock::time_point now, int64_t value) {
      while (!kept_.empty() && !Beats()(kept_.back().second, value)) kept_.pop_back();
      kept_.emplace_back(now, value);
      while (now - kept_.front().first > std::chrono::minutes(1)) kept_.pop_front();
    }
    int64_t best() const noexcept { return kept_.front().second; }

   private:
    std::deque<std::pair<Clock::time_point, int64_t>> kept_;
  };

  Sliding<std::greater<>> peak_allocated_;
  Sliding<std::greater<>> peak_reserved_;
  Sliding<std::less<>> floor_allocated_;
  Sliding<std::greater<>> peak_outside_pools_;
  int64_t pool_bytes_ = 0;
};

}  // namespace memwatch
