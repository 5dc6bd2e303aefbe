// Where each of the latest autograd nodes was made: at which site, and in which of the timeline's
// module calls.
//
// A backward node carries the thread and the sequence number that it was made with, so the table
// names its forward with no hook on any tensor. Only the thread that made a node writes its word.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/charge.h"

namespace memwatch {

class NodeTable {
 public:
  struct alignas(8) Origin {
    uint16_t tag;  // tells the node from the earlier ones in its place
    SiteId site;
    uint32_t call;
  };

  // Applies `change` to the origins of the `count` nodes before `next_number`.
  template <class Change>
  void note(uint64_t thread, uint64_t next_number, uint64_t count, Change change) noexcept {
    for (uint64_t back = std::min(count, kKept); back > 0; --back) {
      const uint64_t key = key_of(thread, next_number - back);
      Origin origin = at(key);
      change(origin);
      origins_[key % kKept].store(origin, std::memory_order_relaxed);
    }
    __builtin_prefetch(&origins_[(key_of(thread, next_number) + kAhead) % kKept], 1);
  }

  Origin find(uint64_t thread, uint64_t number) const noexcept {
    const uint64_t key = key_of(thread, number);
    __builtin_prefetch(&origins_[(key - kAhead) % kKept]);
    return at(key);
  }

 private:
  static constexpr uint64_t kKept = 1 << 18, kAhead = 16;

  static uint64_t key_of(uint64_t thread, uint64_t number) noexcept {
    return thread * 0x9e3779b97f4a7c15 + number;
  }

  Origin at(uint64_t key) const noexcept {
    const auto tag = static_cast<uint16_t>(key / kKept);
    const Origin origin = origins_[key % kKept].load(std::memory_order_relaxed);
    return origin.tag == tag ? origin : Origin{tag, kNoSite, 0};
  }

  std::atomic<Origin> origins_[kKept];
};

// Zeros, which take no memory until they are written.
inline NodeTable node_table;

}  // namespace memwatch
