#include "backends/cuda/allocator/counting/late_start.h"

#include "allocator/profiling/charging.h"
#include "backends/cuda/allocator/counting/counter.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/allocator/graph_pools/retention.h"
#include "backends/cuda/torch/gauges.h"

namespace memwatch::cuda::late_start {
namespace {

struct State {
  Mutex<LockRank::kTraceAttachment> mutex;
  bool has_started = false;
  bool is_tracing = false;
  // While the trace is being attached, a total can reach a ledger by both ways, which does no harm.
  std::atomic<bool> reports_are_of_device_0{false};
};
State& state = *new State;

// A report and its trace entry come from one thread, under one hold of the device's lock. The entry
// comes first for ALLOC and SEGMENT_FREE, and otherwise the report does.
struct Pending {
  DeviceIndex allocating_on = Call::kAnyDevice, releasing_on = Call::kAnyDevice;
  const void* address = nullptr;
  Block block;
  int64_t allocated = 0, reserved = 0;
};
thread_local Pending pending;

// An older storage is resized with no Call.
Charge charge_for(const Block& block) noexcept {
  const Call* const call = Call::innermost();
  if (call != nullptr && call->kind == Call::kAllocate) return call->charge;
  return charging::for_new_block({block.requested_bytes, nullptr}, kGranuleBytes);
}

void on_allocated_bytes(int64_t bytes) noexcept {
  Pending& own = pending;
  own.allocated = bytes;
  Call::this_thread().freeing = nullptr;  // the trace gives the address
  if (const auto device = std::exchange(own.allocating_on, Call::kAnyDevice); device >= 0) {
    Block& block = own.block;
    block.charge = charge_for(block);
    block.size = ledger_of(device).set_cached_allocated(bytes, subject_of(block), block.charge);
    if (block.pool != kNoPool || block.charge || is_observed) {
      pools::list(device, own.address, block);
    }
  } else if (state.reports_are_of_device_0) {
    ledger_of(0).set_cached_allocated(bytes, Subject::kUnlisted);
  }
}

void on_reserved_bytes(int64_t bytes) noexcept {
  pending.reserved = bytes;
  const auto device = std::exchange(pending.releasing_on, Call::kAnyDevice);
  if (device >= 0 || state.reports_are_of_device_0) {
    ledger_of(std::max<int>(device, 0)).set_cached_reserved(bytes);
  }
}

// The shim's deleter has unlisted the block, unless the free went round it.
void count_free(DeviceIndex device, void* address) noexcept try {
  Ledger& ledger = ledger_of(device);
  if (const Call* const call = Call::innermost(); call && call->address == address) {
    ledger.set_cached_allocated(pending.allocated, call->subject, call->charge);
    return;
  }
  const auto block = ledger.unlist(address);
  ledger.set_cached_allocated(pending.allocated, subject_of(block), block.value_or(Block{}).charge);
  if (!block || block->pool == kNoPool) return;
  retention::claim({device, block->pool}, *block);
  pools::block_was_freed(device, *block);
} catch (const std::bad_alloc&) {
  pools::flags.releasing = false;  // with a claim lost, no early release is known to be safe
}

void on_trace(const TraceEntry& entry) noexcept {
  const DeviceIndex device = entry.device_;
  void* const address = reinterpret_cast<void*>(entry.addr_);
  const auto size = static_cast<int64_t>(entry.size_);
  const bool is_mapping =
      entry.action_ == TraceEntry::SEGMENT_MAP || entry.action_ == TraceEntry::SEGMENT_UNMAP;
  const bool grows =
      entry.action_ == TraceEntry::SEGMENT_MAP || entry.action_ == TraceEntry::SEGMENT_ALLOC;
  if (entry.action_ == TraceEntry::ALLOC) {
    Pending& own = pending;
    own.allocating_on = device, own.address = address;
    own.block.requested_bytes = size, own.block.pool = entry.mempool_;
  } else if (entry.action_ == TraceEntry::FREE_REQUESTED) {
    count_free(device, address);
  } else if (entry.action_ == TraceEntry::SEGMENT_FREE) {
    pending.releasing_on = device;
    pools::resize({device, entry.mempool_}, -size, false);
  } else if (is_mapping || grows) {
    ledger_of(device).set_cached_reserved(pending.reserved);
    pools::resize({device, entry.mempool_}, grows ? size : -size, is_mapping);
  }
}

void wait_for_allocations_under_way() {
  for (int device = 0; device < c10::cuda::device_count(); ++device) native->getDeviceStats(device);
}

}  // namespace

void start() {
  gauges::listen(kAllocatedGauge, gauges::calling<on_allocated_bytes>(),
                 wait_for_allocations_under_way);
  gauges::listen(kReservedGauge, gauges::calling<on_reserved_bytes>(),
                 wait_for_allocations_under_way);
  state.has_started = true;
  counter::devices.count = c10::cuda::device_count();
  counter::devices.several_are_used = counter::devices.count > 1;
  counter::devices.home = 0;
  state.reports_are_of_device_0 = c10::cuda::device_count() == 1;
  if (!state.reports_are_of_device_0 || charging::is_needed()) need_trace();
  for (int device = 0; device < c10::cuda::device_count(); ++device) {
    const auto stats = native->getDeviceStats(device);
    const auto& allocated = stats.allocated_bytes[0];
    ledger_of(device).begin_at({allocated.current, stats.reserved_bytes[0].current},
                               allocated.peak);
  }
  const auto segments = native_segments();
  const auto is_in_a_pool = [](const auto& each) { return each.owner_private_pool_id != kNoPool; };
  if (std::any_of(segments.begin(), segments.end(), is_in_a_pool)) need_trace();
  pools::adopt(segments);
}

void need_trace() {
  std::lock_guard guard(state.mutex);
  if (!state.has_started || std::exchange(state.is_tracing, true)) return;
  native->attachAllocatorTraceTracker(on_trace);
  state.reports_are_of_device_0 = false;
}

}  // namespace memwatch::cuda::late_start
