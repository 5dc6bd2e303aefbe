#include "backends/cuda/allocator/graph_pools/expandable.h"

namespace memwatch::cuda::expandable {
namespace {

// The most unmappings that a mapped range can still take, in whatever order its blocks die: one for
// each free stretch that covers a page now, and one for each block, but never more than its pages.
int64_t most_unmappings(const caching::SegmentInfo& range) {
  const size_t page = range.is_large ? large_page_bytes() : size_t{2} << 20;
  int64_t count = 0;
  size_t free_from = 0;
  size_t offset = 0;
  const auto end_free_stretch = [&] { count += (free_from + page - 1) / page < offset / page; };
  for (const auto& block : range.blocks) {
    if (block.allocated) {
      end_free_stretch();
      ++count;
      free_from = offset + block.size;
    }
    offset += block.size;
  }
  end_free_stretch();
  return std::min<int64_t>(count, (range.total_size + page - 1) / page);
}

}  // namespace

bool MappingCount::allows_release(const PoolKey& pool, int64_t live_blocks) {
  if (is_safe_ || live_blocks == 0) return true;
  // A snapshot walks every block of the job, so it is not taken for each tensor that dies.
  if (live_blocks > live_blocks_when_refused_ / 2) return false;
  int64_t needed = 0;
  // Asking for the one pool would miss ranges that begin after an unmapped stretch.
  for (const auto& range : native_segments()) {
    if (range.is_expandable && PoolKey{range.device, range.owner_private_pool_id} == pool) {
      needed += most_unmappings(range);
    }
  }
  live_blocks_when_refused_ = live_blocks;
  return is_safe_ = needed <= balance_;
}

void MappingCount::keep_verdict_of(const MappingCount& copy) {
  is_safe_ = copy.is_safe_;
  live_blocks_when_refused_ = copy.live_blocks_when_refused_;
}

}  // namespace memwatch::cuda::expandable
