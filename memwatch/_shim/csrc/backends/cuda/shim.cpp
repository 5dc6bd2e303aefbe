#include "backends/cuda/shim.h"

#include <c10/cuda/CUDAFunctions.h>

#include "backends/cuda/allocator/captures.h"
#include "backends/cuda/allocator/counting/counter.h"
#include "backends/cuda/allocator/counting/deleter.h"
#include "backends/cuda/allocator/counting/pool_calls.h"
#include "backends/cuda/allocator/counting/sampled_stats.h"
#include "backends/cuda/allocator/graph_pools/handles.h"
#include "backends/cuda/allocator/graph_pools/parked_stats.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/allocator/graph_pools/retention.h"
#include "backends/cuda/allocator/graph_pools/workspaces.h"
#include "backends/cuda/allocator/mode.h"
#include "backends/cuda/allocator/uncached/direct.h"
#include "backends/cuda/allocator/uncached/direct_stats.h"
#include "backends/cuda/allocator/uncached/limit.h"
#include "backends/cuda/charges.h"
#include "backends/cuda/outcome.h"
#include "backends/cuda/timeline/timing.h"
#include "core/hooks.h"
#include "core/ledger.h"

namespace memwatch::cuda {
namespace {

Handles& handles = *new Handles;
thread_local bool oom_was_observed = false;

void before_allocating_raw(size_t size) {
  if (events::is_on.load(std::memory_order_relaxed) && size != 0) {
    timing::device_last_allocated_on = c10::cuda::current_device();
  }
}

// Under throw_on_cudamalloc_oom, the native allocator calls no observer on the allocating thread.
[[gnu::noinline]] void report_if_unobserved(size_t size) noexcept {
  if (!std::exchange(oom_was_observed, false)) report_oom(size);
}

[[gnu::noinline]] void list_with_care(const Call& call, const void* address,
                                      size_t requested_bytes) {
  if (call.size > 0 && (call.pool != kNoPool || is_observed)) {
    Block block{call.size, static_cast<int64_t>(requested_bytes), call.charge};
    block.pool = call.pool;
    pools::list(call.device, address, block);
  } else if (call.size > 0 && (call.charge || call.device != counter::devices.home)) {
    ledger_of(call.device).list_packed(address, call.size, call.charge);
  }
  if (pools::flags.bytes_are_stale) pools::reconcile();
}

template <class Allocate>
[[gnu::always_inline]] inline auto from_native(size_t size, const void* caller,
                                               Allocate allocate) try {
  const Charge charge = charge_for(size, caller, kGranuleBytes);
  Call call(Call::kAllocate, counter::device_for_allocation());
  call.charge = charge;
  auto block = allocate();
  if (RareFlag::any() || unlikely(call.subject == Subject::kInPool)) {
    list_with_care(call, address_of(block), size);
  } else if (likely(call.charge && call.size > 0)) {
    ledger_of(call.device).list_packed(address_of(block), call.size, call.charge);
  }
  return block;
} catch (const c10::OutOfMemoryError&) {
  report_if_unobserved(size);
  throw;
}

// With caching off, the native allocator still serves pools: addresses in a graph must not move.
bool goes_to_the_driver(DeviceIndex device, cudaStream_t stream) {
  deleter::give_back_what_is_due();
  return !captures::is_routed(device, stream);
}

// One return, so that the block is made in place. It adds no frame: see docs/architecture.md.
[[gnu::always_inline]] inline c10::DataPtr allocate_cached(size_t size, const void* caller) {
  c10::DataPtr block = from_native(size, caller, [&] { return native->allocate(size); });
  deleter::attach_to(block);
  return block;
}

[[gnu::noinline]] c10::DataPtr allocate_uncached(size_t size, const void* caller) {
  const auto stream = c10::cuda::getCurrentCUDAStream();
  if (!goes_to_the_driver(stream.device_index(), stream)) return allocate_cached(size, caller);
  void* const block =
      direct::allocate(size, stream.device_index(), stream, charge_for(size, caller, 1));
  return {block, block, deleter::free_block, stream.device()};
}

}  // namespace

void Shim::observe_ooms() {
  std::call_once(observing_, [this] {
    native_.attachOutOfMemoryObserver([](int64_t device, size_t size, size_t, size_t free_bytes) {
      oom_was_observed = true;
      hooks.out_of_memory(device, size, free_bytes);
    });
  });
}

void Shim::init(int device_count) {
  native_.init(device_count);
  counter::devices_are_ready();
  observe_ooms();
}

[[gnu::hot, gnu::flatten]] c10::DataPtr Shim::allocate(size_t size) {
  const void* const caller = __builtin_return_address(0);
  c10::DataPtr block =
      unlikely(mode::is_direct()) ? allocate_uncached(size, caller) : allocate_cached(size, caller);
  if (unlikely(events::is_on.load(std::memory_order_relaxed)) && size != 0) {
    timing::device_last_allocated_on = block.device().index();
  }
  return block;
}

void* Shim::raw_alloc(size_t size) {
  if (size != 0 && mode::is_direct()) {
    return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream());
  }
  before_allocating_raw(size);
  return from_native(size, __builtin_return_address(0), [&] { return native_.raw_alloc(size); });
}

void* Shim::raw_alloc_with_stream(size_t size, cudaStream_t stream) {
  before_allocating_raw(size);
  if (size != 0 && mode::is_direct()) {
    const DeviceIndex device = c10::cuda::current_device();
    if (goes_to_the_driver(device, stream)) {
      return direct::allocate(size, device, stream,
                              charge_for(size, __builtin_return_address(0), 1));
    }
  }
  return from_native(size, __builtin_return_address(0),
                     [&] { return native_.raw_alloc_with_stream(size, stream); });
}

void Shim::raw_delete(void* block) { raw_deleter()(block); }

c10::DeleterFnPtr Shim::raw_deleter() const {
  mode::is_direct();
  return mode::wraps_deleters ? deleter::free_block : mode::native_deleter;
}

void Shim::recordStream(const c10::DataPtr& block, c10::cuda::CUDAStream stream) {
  if (block.get_deleter() != deleter::free_block) return native_.recordStream(block, stream);
  if (direct::record_stream(block.get(), stream)) return;
  if (pools::flags.any_exists && is_external(stream)) {
    ledger_of(block.device().index()).with_blocks([&](BlockTable& table, BlockObserver*) {
      if (Block* const listed = table.find(block.get())) listed->has_external_stream = true;
    });
  }
  // The native allocator silently ignores a block with any deleter but its own. With no context,
  // this stand-in frees nothing.
  native_.recordStream({block.get(), nullptr, mode::native_deleter, block.device()}, stream);
}

void* Shim::getBaseAllocation(void* block, size_t* size) {
  const auto direct_size = direct::size_of(block);
  if (!direct_size) return native_.getBaseAllocation(block, size);
  if (size != nullptr) *size = *direct_size;
  return block;
}

caching::ShareableHandle Shim::shareIpcHandle(void* block) {
  if (!direct::size_of(block)) return native_.shareIpcHandle(block);
  // A bare handle, without torch's private prefix, is a form that every version of torch opens.
  cudaIpcMemHandle_t handle;
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, block));
  return {0, std::string(handle.reserved, sizeof handle.reserved)};
}

#ifdef MEMWATCH_HAS_allocateWithAddress
// The address is one in the native allocator's own segments, whatever the mode.
c10::DataPtr Shim::allocateWithAddress(size_t size, void* address) {
  mode::is_direct();
  c10::DataPtr block = from_native(size, __builtin_return_address(0),
                                   [&] { return native_.allocateWithAddress(size, address); });
  deleter::attach_to(block);
  return block;
}
#endif

#ifdef MEMWATCH_HAS_annotateMemory
void Shim::annotateMemory(const void* block, const std::string& metadata) {
  if (!direct::size_of(block)) native_.annotateMemory(block, metadata);
}
#endif

#ifdef MEMWATCH_HAS_allocation_stream_info
// With no answer, torch copies at once where it would have put the copy off.
std::optional<c10::AllocationStreamInfo> Shim::allocation_stream_info(const void* block) const {
  return direct::size_of(block) ? std::nullopt : native_.allocation_stream_info(block);
}
#endif

void Shim::enable(bool value) { mode::set_enabled(value); }
bool Shim::isEnabled() const { return mode::is_enabled(); }
double Shim::getMemoryFraction(DeviceIndex device) { return limit::fraction(device); }

void Shim::setMemoryFraction(double fraction, DeviceIndex device) {
  limit::set_fraction(device, fraction);
}

void Shim::attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
  native_.attachOutOfMemoryObserver(observer);
  limit::add_observer(std::move(observer));
}

void Shim::emptyCache(MempoolId_t handle) {
  pool_calls::catch_up();
  pools::empty_cache(handles.pool_of(handle));
}

caching::DeviceStats Shim::getDeviceStats(DeviceIndex device) {
  caching::DeviceStats stats = native_.getDeviceStats(device);
  if (pools::flags.any_exists) parked_stats::take_from(stats, device);
  direct_stats::add_to(stats, device);
  return stats;
}

void Shim::resetAccumulatedStats(DeviceIndex device) {
  sampled_stats::reset_accumulated(device);
  direct_stats::reset_accumulated(device);
}

void Shim::resetPeakStats(DeviceIndex device) {
  native_.resetPeakStats(device);
  direct_stats::reset_peaks(device);
}

caching::SnapshotInfo Shim::snapshot(MempoolId_t handle MEMWATCH_SINCE_2_11(bool include_traces)) {
  caching::SnapshotInfo info =
      native_.snapshot(handles.pool_of(handle) MEMWATCH_SINCE_2_11(include_traces));
  if (pools::flags.any_exists) parked_stats::take_from(info.segments);
  for (auto& segment : info.segments) {
    MempoolId_t& pool = segment.owner_private_pool_id;
    if (pool != kNoPool) pool = handles.handle_of(pool);
  }
  if (handle == kNoPool) direct::append_segments(info.segments);
  return info;
}

void Shim::beginAllocateToPool(DeviceIndex device, MempoolId_t handle,
                               std::function<bool(cudaStream_t)> filter) {
  const PoolKey pool = handles.pool_of(device, handle);
  if (workspaces::holds_a_block_in(pool) || pools::is_kept_for_a_claim(pool)) {
    handles.point_at_a_new_pool({device, handle});
  }
  pool_calls::begin_routing(handles.pool_of(device, handle), std::move(filter));
}

void Shim::endAllocateToPool(DeviceIndex device, MempoolId_t handle) {
  if (is_observed) note_workspaces();  // before a reset can clear them unseen
  pool_calls::end_routing(handles.pool_of(device, handle));
}

void Shim::createOrIncrefPool(DeviceIndex device, MempoolId_t handle, PoolAllocator allocator) {
  pool_calls::take_reference(handles.pool_of(device, handle), std::move(allocator));
}

void Shim::releasePool(DeviceIndex device, MempoolId_t handle) {
  pool_calls::release_reference(handles.pool_of(device, handle));
}

int Shim::getPoolUseCount(DeviceIndex device, MempoolId_t handle) {
  return native_.getPoolUseCount(device, handles.pool_of(device, handle).second);
}

bool Shim::checkPoolLiveAllocations(DeviceIndex device, MempoolId_t handle,
                                    const std::unordered_set<void*>& expected) {
  const PoolKey pool = handles.pool_of(device, handle);
  retention::unpark(pool);
  return native_.checkPoolLiveAllocations(device, pool.second, expected);
}

std::shared_ptr<caching::AllocatorState> Shim::getCheckpointState(DeviceIndex device,
                                                                  MempoolId_t handle) {
  const PoolKey pool = handles.pool_of(device, handle);
  pools::never_release(pool);
  return native_.getCheckpointState(device, pool.second);
}

caching::CheckpointDelta Shim::setCheckpointPoolState(
    DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) {
  const Charge charge = charge_for(kSamplingBytes, nullptr, 1);
  caching::CheckpointDelta delta = [&] {
    Call call(Call::kAllocate, device);
    call.subject = Subject::kInPool;
    return native_.setCheckpointPoolState(device, std::move(state));
  }();
  for (void* address : delta.ptrs_freed) {
    const auto block = ledger_of(device).unlist(address);
    if (!block) continue;
    ledger_of(device).refund(*block);
    pools::block_was_freed(device, *block);
  }
  if (!delta.dataptrs_allocd.empty()) pools::list_missing_blocks(device);
  for (c10::DataPtr& block : delta.dataptrs_allocd) {
    ledger_of(device).charge_late(block.get(), charge);
    deleter::attach_to(block);
  }
  return delta;
}

#ifdef MEMWATCH_HAS_restoreExpandableSegment
void Shim::restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t handle,
                                    bool is_small, size_t address, size_t size, size_t page,
                                    HandleType type, const Ranges& mapped) {
  const MempoolId_t pool = handles.pool_of(device, handle).second;
  Call call(Call::kAllocate, device);
  call.pool = pool;
  if (device != counter::devices.home) counter::note_device(device);
  native_.restoreExpandableSegment(device, stream, pool, is_small, address, size, page, type,
                                   mapped);
}
#endif

}  // namespace memwatch::cuda
