// The shim's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>

namespace memwatch::threads {

// glibc aborts the process if a new thread gets its stack, and then no memory for its thread-local
// variables. So this throws unless there is room for both.
inline void require_room_for_a_thread() {
  size_t stack_bytes = 0;
  if (pthread_attr_t defaults; pthread_getattr_default_np(&defaults) == 0) {
    pthread_attr_getstacksize(&defaults, &stack_bytes);
    pthread_attr_destroy(&defaults);
  }
  const size_t bytes = stack_bytes + (4 << 20);
  void* const room = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  munmap(room, bytes);
}

// A thread inherits its maker's mask, and must not take the signals that the job is waiting for.
// Throws if no thread can be started.
template <class Work>
void start(Work work) {
  require_room_for_a_thread();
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
    try {
      work();
    } catch (const std::exception&) {
      // It ends this thread, and must not end the job.
    }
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

inline std::chrono::nanoseconds time_worked(clockid_t clock = CLOCK_THREAD_CPUTIME_ID) noexcept {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// Unlike the kernel's id, this is never given to a later thread.
inline uint32_t serial() noexcept {
  static std::atomic<uint32_t> last{0};
  thread_local const uint32_t own = ++last;
  return own;
}

}  // namespace memwatch::threads
