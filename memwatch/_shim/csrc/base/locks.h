// A lock that is held for a few instructions, where a mutex would double the cost of counting.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace memwatch {

class SpinLock {
 public:
  void lock() noexcept {
    while (held_.exchange(true, std::memory_order_acquire)) wait();
  }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void wait() const noexcept {
    for (int spins = 0; held_.load(std::memory_order_relaxed); ++spins) {
      // The holder may be waiting for this very core, and yielding would not let it run if its
      // priority is lower.
      if (spins > 4000) std::this_thread::sleep_for(std::chrono::microseconds(1));
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace memwatch
