// The shim's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace memwatch::threads {

// A thread inherits its maker's mask, and must not take the signals that the job is waiting for.
template <class Work>
void start(Work work) {
  struct SignalsBlocked {
    sigset_t previous;
    SignalsBlocked() noexcept {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
  } const blocked;
  std::thread([work] {
    pthread_setname_np(pthread_self(), "memwatch");
    work();
  }).detach();
}

// Not a std::future, whose timed wait needs a newer C++ library than torch does.
class Event {
 public:
  void set() {
    std::lock_guard guard(mutex_);
    is_set_ = true;
    changed_.notify_all();
  }

  bool wait_until(std::chrono::steady_clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [this] { return is_set_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_set_ = false;
};

// Unlike the kernel's id, this is never given to a later thread.
inline uint32_t serial() noexcept {
  static std::atomic<uint32_t> last{0};
  thread_local const uint32_t own = ++last;
  return own;
}

}  // namespace memwatch::threads
