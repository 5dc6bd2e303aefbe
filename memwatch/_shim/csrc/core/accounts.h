// The account, which is a module and a phase, that each thread's new blocks are charged to.
#pragma once

#include <atomic>
#include <vector>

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

struct Balance {
  Account account;
  int64_t bytes;
};

// What each account holds on one device. Its ledger's lock guards it.
class Balances {
 public:
  [[gnu::noinline]] void add(Account account, int64_t bytes) noexcept try {
    if (account >= totals_.size()) totals_.resize(account + 1);
    totals_[account] += bytes;
  } catch (const std::bad_alloc&) {
  }

  // They add up to `allocated_bytes`, since what is charged to nobody else goes to kNoAccount.
  std::vector<Balance> read(int64_t allocated_bytes) const {
    std::vector<Balance> result;
    for (Account account = 0; account < totals_.size(); ++account) {
      if (totals_[account] != 0) result.push_back({account, totals_[account]});
      allocated_bytes -= totals_[account];
    }
    if (allocated_bytes != 0) result.push_back({kNoAccount, allocated_bytes});
    return result;
  }

 private:
  std::vector<int64_t> totals_;
};

}  // namespace memwatch
