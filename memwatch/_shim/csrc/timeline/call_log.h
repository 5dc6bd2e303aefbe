// One thread's recent module calls, by the autograd sequence numbers that were given out in each.
//
// A backward node carries the number and the thread that it was made with, so this names its module
// with no hook on any tensor.
#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/locks.h"
#include "base/ring.h"
#include "core/labels.h"

namespace memwatch {

class CallLog {
 public:
  using Serial = uint64_t;
  static constexpr Serial kNoCall = UINT64_MAX;

  struct Call {
    Serial serial = kNoCall;
    Serial parent = kNoCall;
    Label label = kNoModule;
    bool is_wrapper = false;
    bool is_wrapped = false;
    uint64_t first_number = 0;
  };

  Call enter(Label label, bool is_wrapper, bool is_wrapped, uint64_t number) {
    std::lock_guard guard(lock_);
    const Call call{calls_.end(), current_, label, is_wrapper, is_wrapped, number};
    calls_.push(call);
    switch_to(call.serial, number);
    return call;
  }

  void leave(const Call& call, uint64_t number) {
    std::lock_guard guard(lock_);
    // So that inference between a forward and its backward does not push the forward out.
    const bool made_no_node = number == call.first_number;
    if (made_no_node && calls_.has(call.serial) && call.serial + 1 == calls_.end()) calls_.pop();
    switch_to(call.parent, number);
  }

  // The calls that were open when `number` was given out, the outermost first.
  void find(uint64_t number, std::vector<Call>& chain) {
    std::lock_guard guard(lock_);
    const uint64_t after = first_change_after(number);
    Serial serial = after == changes_.begin() ? kNoCall : changes_[after - 1].serial;
    for (; calls_.has(serial); serial = chain.back().parent) chain.push_back(calls_[serial]);
    std::reverse(chain.begin(), chain.end());
  }

 private:
  static constexpr uint64_t kKept = 1 << 16;

  struct Change {
    uint64_t number;
    Serial serial;
  };

  void switch_to(Serial serial, uint64_t number) {
    current_ = serial;
    const uint64_t last = changes_.end() - 1;
    if (changes_.has(last) && changes_[last].number == number) changes_.pop();
    changes_.push({number, serial});
  }

  // Backward runs from the newest numbers down, so the search widens from the last answer.
  uint64_t first_change_after(uint64_t number) noexcept {
    const auto is_after = [&](uint64_t place) { return changes_[place].number > number; };
    uint64_t low = changes_.begin();
    uint64_t high = changes_.has(answer_) && is_after(answer_) ? answer_ : changes_.end();
    for (uint64_t reach = 1; low < high; reach *= 2) {
      const uint64_t place = high - std::min(reach, (high - low + 1) / 2);
      if (is_after(place)) {
        high = place;
      } else {
        low = place + 1;
        reach = high - low;
      }
    }
    return answer_ = low;
  }

  SpinLock<LockRank::kCallLog> lock_;
  Serial current_ = kNoCall;
  uint64_t answer_ = 0;
  Ring<Call, kKept> calls_;
  Ring<Change, 2 * kKept> changes_;
};

}  // namespace memwatch
