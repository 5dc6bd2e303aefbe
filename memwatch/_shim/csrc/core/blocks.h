// Which account each live block of one device is charged to. Its ledger's lock guards it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <memory>
#include <vector>

#include "core/labels.h"

namespace memwatch {

// Whether new blocks are charged. Those that have been are followed until they are freed.
inline std::atomic<bool> is_charging{false};

// The closure that an optimizer's step was given. Wrapping it would show, and an allocation takes
// no GIL. But a running function holds a reference to its code, so the count tells whether it runs.
struct Closure {
  const volatile uint32_t* references = nullptr;
  uint32_t when_idle = 0;

  bool is_running() const noexcept { return references != nullptr && *references > when_idle; }
};

// What this thread's allocations are charged to. spans.cpp keeps it current, from any thread.
struct Payer {
  std::atomic<Account> account{kNoAccount};
  std::atomic<Account> within_closure{kNoAccount};
  Closure closure;  // the innermost step's. Only the thread itself uses it.

  Account now() const noexcept {
    return (closure.is_running() ? within_closure : account).load(std::memory_order_relaxed);
  }
};
inline thread_local Payer payer;

struct Balance {
  Account account;
  int64_t bytes;
};

// Between two allocations, a job pushes the table out of the CPU's caches. So changes wait in a
// list, and are entered together.
class Charges {
 public:
  // Positive bytes allocate the block, and negative ones free it.
  void change(const void* block, int64_t bytes) noexcept {
    Account account = kNoAccount;
    if (bytes > 0 && is_charging.load(std::memory_order_relaxed)) {
      account = payer.now();
    }
    if (account == kNoAccount && (bytes >= 0 || waiting_ == nullptr)) return;
    if (waiting_ == nullptr) waiting_.reset(new (std::nothrow) Change[kMostWaiting]);
    if (waiting_ == nullptr) return;  // the block then counts as nobody's
    waiting_[waiting_count_] = {block, {account, bytes}};
    if (++waiting_count_ == kMostWaiting) enter_waiting();
  }

  // They add up to `allocated_bytes`, since what is charged to nobody else goes to kNoAccount.
  std::vector<Balance> balances(int64_t allocated_bytes) {
    enter_waiting();
    std::vector<Balance> result;
    for (Account account = 0; account < totals_.size(); ++account) {
      if (totals_[account] != 0) result.push_back({account, totals_[account]});
      allocated_bytes -= totals_[account];
    }
    if (allocated_bytes != 0) result.push_back({kNoAccount, allocated_bytes});
    return result;
  }

  Account account_of_block(const void* block) noexcept {
    enter_waiting();
    const auto found = blocks_.find(block);
    return found == blocks_.end() ? kNoAccount : found->second.account;
  }

 private:
  static constexpr size_t kMostWaiting = 2048;

  struct Change {
    const void* block;
    Balance balance;
  };

  [[gnu::noinline]] void enter_waiting() noexcept {
    for (size_t i = 0; i < waiting_count_; ++i) {
      const auto& [block, balance] = waiting_[i];
      balance.bytes < 0 ? forget(block) : charge(block, balance);
    }
    waiting_count_ = 0;
  }

  void charge(const void* block, const Balance& balance) noexcept try {
    if (balance.account >= totals_.size()) totals_.resize(balance.account + 1);
    if (blocks_.emplace(block, balance).second) totals_[balance.account] += balance.bytes;
  } catch (const std::bad_alloc&) {
  }

  void forget(const void* block) noexcept {
    if (const auto found = blocks_.find(block); found != blocks_.end()) {
      totals_[found->second.account] -= found->second.bytes;
      blocks_.erase(found);
    }
  }

  std::unique_ptr<Change[]> waiting_;  // null until a block is charged
  size_t waiting_count_ = 0;
  ska::flat_hash_map<const void*, Balance> blocks_;
  std::vector<int64_t> totals_;
};

}  // namespace memwatch
