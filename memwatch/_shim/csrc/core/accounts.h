// The account, which is a module and a phase, that each thread's new blocks are charged to.
#pragma once

#include <atomic>

#include "core/labels.h"

namespace memwatch {

// Whether new blocks are charged. Those that have been stay charged until they are freed.
inline std::atomic<bool> is_charging{false};

// The closure that an optimizer's step was given. The job would notice a wrapper round it, and an
// allocation takes no GIL. But a running function holds a reference to its code object, so that
// object's reference count tells whether it is running.
struct Closure {
  const volatile uint32_t* references = nullptr;
  uint32_t when_idle = 0;

  bool is_running() const noexcept { return references != nullptr && *references > when_idle; }
};

// The thread's stack of spans keeps this up to date, and may do so from another thread.
struct CurrentAccount {
  std::atomic<Account> account{kNoAccount};
  std::atomic<Account> within_closure{kNoAccount};
  Closure closure;  // the innermost step's. Only the thread itself uses it.

  Account now() const noexcept {
    return (closure.is_running() ? within_closure : account).load(std::memory_order_relaxed);
  }
};
inline thread_local CurrentAccount current_account;

}  // namespace memwatch
