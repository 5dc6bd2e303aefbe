// When a dead pool of expandable segments can be released while some of its blocks are live.
//
// torch counts a pool up for each mapping and down for each unmapping, and destroys it at zero. One
// mapping with a live block in its middle takes several unmappings, so torch then asserts, or
// destroys the pool under that block. A partial release must never bring that about.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::expandable {

class MappingCount {
 public:
  void mapped() { ++balance_; }
  void unmapped() { balance_ -= balance_ > 0; }
  // After unmappings that were not counted, only one more is sure to be allowed.
  void lost_count() { balance_ = std::min<int64_t>(balance_, 1); }
  bool is_in_use() const { return balance_ > 0; }

  // Reads the native allocator's snapshot, so call it on a copy, outside every lock.
  bool allows_release(const PoolKey& pool, int64_t live_blocks);
  void keep_verdict_of(const MappingCount& copy);

 private:
  int64_t balance_ = 0;
  bool is_safe_ = false;
  int64_t live_blocks_when_refused_ = std::numeric_limits<int64_t>::max();
};

}  // namespace memwatch::cuda::expandable
