#include "backends/cuda/allocator/uncached/direct_stats.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/ledger.h"

namespace memwatch::cuda::direct_stats {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;
using caching::DeviceStats;

constexpr size_t kAll = static_cast<size_t>(StatType::AGGREGATE);

// The blocks that are in one state, by number and by size.
struct Tally {
  StatArray count;
  StatArray bytes;

  template <void (Stat::*direction)(size_t)>
  void change(size_t size) {
    for (const size_t type : {kAll, static_cast<size_t>(stat_type_of(size))}) {
      (count[type].*direction)(1);
      (bytes[type].*direction)(size);
    }
  }

  void reset(void (Stat::*part)()) {
    for (Stat& stat : count) (stat.*part)();
    for (Stat& stat : bytes) (stat.*part)();
  }
};

struct Tallies {
  Tally in_use;
  Tally held;  // in use, or waiting for a capture to end
  int64_t retries = 0;
  int64_t ooms = 0;
};

struct State {
  SpinLock<LockRank::kDirectStats> lock;
  std::map<DeviceIndex, Tallies> tallies;
};
State& state = *new State;

// The two sources may have peaked at different times, so the sum of the peaks could be too high.
void add(StatArray& total, const StatArray& part) {
  for (size_t type = 0; type < total.size(); ++type) {
    total[type].current += part[type].current;
    total[type].allocated += part[type].allocated;
    total[type].freed += part[type].freed;
    total[type].peak = std::max({total[type].peak, part[type].peak, total[type].current});
  }
}

void raise_peak(StatArray& stats, int64_t peak) {
  stats[kAll].peak = std::max(stats[kAll].peak, peak);
}

}  // namespace

void allocated(DeviceIndex device, size_t size, const void* block, Charge charge) {
  std::lock_guard guard(state.lock);
  Tallies& ours = state.tallies[device];
  ours.in_use.change<&Stat::increase>(size);
  ours.held.change<&Stat::increase>(size);
  ledger_of(device).allocate_direct(block, size, charge);
}

void freed(DeviceIndex device, size_t size, const void* block) {
  std::lock_guard guard(state.lock);
  state.tallies[device].in_use.change<&Stat::decrease>(size);
  ledger_of(device).free_direct(block, /*stays_reserved=*/true);
}

void given_back(DeviceIndex device, size_t size) {
  std::lock_guard guard(state.lock);
  state.tallies[device].held.change<&Stat::decrease>(size);
  ledger_of(device).unreserve(size);
}

void retried(DeviceIndex device) {
  std::lock_guard guard(state.lock);
  ++state.tallies[device].retries;
  ledger_of(device).count_retries(1);
}

void ran_out(DeviceIndex device) {
  std::lock_guard guard(state.lock);
  ++state.tallies[device].ooms;
}

int64_t reserved_bytes(DeviceIndex device) {
  std::lock_guard guard(state.lock);
  return state.tallies[device].held.bytes[kAll].current;
}

void add_to(DeviceStats& stats, DeviceIndex device) {
  std::lock_guard guard(state.lock);
  const auto found = state.tallies.find(device);
  if (found == state.tallies.end()) return;
  const Tallies& ours = found->second;
  add(stats.allocation, ours.in_use.count);
  add(stats.allocated_bytes, ours.in_use.bytes);
  add(stats.segment, ours.held.count);
  add(stats.reserved_bytes, ours.held.bytes);
  add(stats.active, ours.held.count);
  add(stats.active_bytes, ours.held.bytes);
  add(stats.requested_bytes, ours.held.bytes);
  stats.num_device_alloc += ours.held.count[kAll].allocated;
  stats.num_device_free += ours.held.count[kAll].freed;
  stats.num_alloc_retries += ours.retries;
  stats.num_ooms += ours.ooms;
  // The ledger sees both sources together, and so has the exact peaks of their sum.
  const Figures together = ledger_of(device).read(kTorchWindow);
  raise_peak(stats.allocated_bytes, together.peak_allocated_bytes);
  raise_peak(stats.active_bytes, together.peak_allocated_bytes);
  raise_peak(stats.reserved_bytes, together.peak_reserved_bytes);
}

void reset_peaks(DeviceIndex device) {
  std::lock_guard guard(state.lock);
  ledger_of(device).restart_window(kTorchWindow);
  if (const auto found = state.tallies.find(device); found != state.tallies.end()) {
    found->second.in_use.reset(&Stat::reset_peak);
    found->second.held.reset(&Stat::reset_peak);
  }
}

void reset_accumulated(DeviceIndex device) {
  std::lock_guard guard(state.lock);
  if (const auto found = state.tallies.find(device); found != state.tallies.end()) {
    found->second.in_use.reset(&Stat::reset_accumulated);
    found->second.held.reset(&Stat::reset_accumulated);
    found->second.retries = found->second.ooms = 0;
  }
}

}  // namespace memwatch::cuda::direct_stats
