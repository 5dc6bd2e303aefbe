// The free bytes in the segments of torch's own cache, and what keeps each from being given back.
#pragma once

#include <vector>

#include "backends/cuda/torch/native.h"
#include "core/ledger.h"

namespace memwatch::cuda::gaps {

inline std::vector<Gap> read(int device) {
  std::vector<Gap> rows;
  for (const caching::SegmentInfo& segment : native_segments()) {
    const int64_t free_bytes = segment.total_size - segment.allocated_size;
    if (segment.device != device || segment.owner_private_pool_id != kNoPool || free_bytes == 0)
      continue;
    size_t address = segment.address, largest = 0, largest_bytes = 0;
    for (const auto& block : segment.blocks) {
      if (block.allocated && block.size > largest_bytes)
        largest = address, largest_bytes = block.size;
      address += block.size;
    }
    const Block pin = ledger_of(device).block_at(reinterpret_cast<void*>(largest));
    rows.push_back({free_bytes, reinterpret_cast<int64_t>(segment.stream), segment.is_large,
                    segment.is_expandable, static_cast<int64_t>(segment.allocated_size),
                    pin.charge.site});
  }
  return rows;
}

}  // namespace memwatch::cuda::gaps
