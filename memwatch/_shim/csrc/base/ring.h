// The last so many items of a series, by their places in the whole series.
//
// They are kept in one piece. A std::deque scatters small, long-lived blocks over the job's heap,
// which slows every malloc that torch makes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace memwatch {

template <class Item, uint64_t kKept>
class Ring {
 public:
  uint64_t begin() const noexcept { return begin_; }
  uint64_t end() const noexcept { return end_; }
  bool has(uint64_t place) const noexcept { return begin_ <= place && place < end_; }
  const Item& operator[](uint64_t place) const noexcept { return items_[place % kKept]; }

  void push(const Item& item) {
    const uint64_t slot = end_ % kKept;
    if (slot == items_.size()) items_.emplace_back();
    items_[slot] = item;
    if (++end_ - begin_ > kKept) ++begin_;
    // Or the next lock to be taken would wait for that store to come from memory.
    __builtin_prefetch(items_.data() + std::min(slot + 8, items_.size()), /*for writing*/ 1);
  }

  void pop() noexcept { --end_; }

 private:
  std::vector<Item> items_;
  uint64_t begin_ = 0;
  uint64_t end_ = 0;
};

}  // namespace memwatch
