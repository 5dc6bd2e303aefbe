#include "backends/cuda/allocator/graph_pools/parked_stats.h"

#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <set>

#include "backends/cuda/allocator/graph_pools/retention.h"
#include "core/ledger.h"

namespace memwatch::cuda::parked_stats {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatType;

void take_from(caching::DeviceStats& stats, DeviceIndex device) {
  const auto parked = retention::parked_on(device);
  if (!parked) return;
  const auto take = [](Stat& stat, int64_t amount) {
    stat.current -= amount;
    stat.freed += amount;
  };
  for (const auto& block : *parked) {
    for (const auto type : {StatType::AGGREGATE, stat_type_of(block.requested_bytes)}) {
      take(stats.allocation[static_cast<size_t>(type)], 1);
      take(stats.allocated_bytes[static_cast<size_t>(type)], block.size);
    }
  }
  // torch's peak has had parked blocks in it, and the ledger's has not.
  const int64_t peak = ledger_of(device).read(kTorchWindow).peak_allocated_bytes;
  for (Stat& stat : stats.allocated_bytes) stat.peak = std::min(stat.peak, peak);
}

void take_from(std::vector<caching::SegmentInfo>& segments) {
  std::set<size_t> addresses;
  for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    const auto parked = retention::parked_on(device);
    if (!parked) return;
    for (const auto& block : *parked) addresses.insert(reinterpret_cast<size_t>(block.address));
  }
  for (auto& segment : segments) {
    size_t address = segment.address;
    for (auto& block : segment.blocks) {
      if (block.allocated && addresses.count(address) != 0) {
        block.allocated = false;
        segment.allocated_size -= block.size;
      }
      address += block.size;
    }
  }
}

}  // namespace memwatch::cuda::parked_stats
