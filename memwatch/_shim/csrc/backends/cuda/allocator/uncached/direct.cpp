#include "backends/cuda/allocator/uncached/direct.h"

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <mutex>

#include "backends/cuda/allocator/captures.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/allocator/uncached/direct_stats.h"
#include "backends/cuda/allocator/uncached/limit.h"
#include "core/ledger.h"

namespace memwatch::cuda::direct {
namespace {

struct Allocation {
  size_t size;
  DeviceIndex device;
  cudaStream_t stream;
  // cudaFree waits for the block's own device, but not for others that are using it.
  std::vector<DeviceIndex> other_devices;
};

struct Table {
  SpinLock<LockRank::kDirectBlocks> lock;
  ska::flat_hash_map<const void*, Allocation> live;
  std::vector<std::pair<void*, Allocation>> deferred;
};
Table& table = *new Table;
RareFlag any_is_live, any_deferred;

void tell_profiler(void* address, int64_t change, DeviceIndex device) {
  if (!c10::memoryProfilingEnabled()) return;
  const Figures now = ledger_of(device).read(kLifetimeWindow);
  c10::reportMemoryUsageToProfiler(address, change, now.allocated_bytes, now.reserved_bytes,
                                   {c10::kCUDA, device});
}

void* try_allocate(size_t size, DeviceIndex device, Charge charge) {
  const limit::Reservation room(device, size);
  if (!room) return nullptr;
  // When there is no capture, this is cheaper than changing the thread's mode.
  const captures::NoCaptureGuard no_capture;
  std::optional<RelaxedCapture> relaxed;
  if (!no_capture) relaxed.emplace();
  void* address = nullptr;
  const cudaError_t error = cudaMalloc(&address, size);
  if (error == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  C10_CUDA_CHECK(error);
  direct_stats::allocated(device, size, address, charge);
  return address;
}

// What the native allocator does before it gives up.
void make_room(DeviceIndex device) {
  direct_stats::retried(device);
  auto* const callbacks = c10::FreeCudaMemoryCallbacksRegistry();
  for (const auto& name : callbacks->Keys()) callbacks->Create(name)->Execute();
  finish_deferred_frees();
  if (const captures::NoCaptureGuard no_capture; no_capture) pools::empty_cache(kNoPool);
}

// A deleter cannot throw. An error here means that the context is broken or gone, and the job
// learns that from its next CUDA call.
void give_back(void* address, const Allocation& block) noexcept {
  try {
    for (const DeviceIndex device : block.other_devices) {
      const c10::cuda::CUDAGuard guard(device);
      C10_CUDA_CHECK(cudaDeviceSynchronize());
    }
    // On a new thread, cudaFree would otherwise open a context on GPU 0.
    std::optional<c10::cuda::CUDAGuard> guard;
    if (c10::cuda::device_count() > 1 && c10::cuda::current_device() != block.device) {
      guard.emplace(block.device);
    }
    C10_CUDA_CHECK(cudaFree(address));
  } catch (const std::exception&) {
  }
  direct_stats::given_back(block.device, block.size);
  limit::share_with_native(block.device);
}

std::optional<Allocation> take(void* address) {
  if (!any_is_live) return std::nullopt;
  std::lock_guard guard(table.lock);
  const auto found = table.live.find(address);
  if (found == table.live.end()) return std::nullopt;
  Allocation block = std::move(found->second);
  table.live.erase(found);
  any_is_live = !table.live.empty();
  return block;
}

caching::SegmentInfo segment_of(const void* address, const Allocation& block, bool is_live) {
  caching::SegmentInfo segment;
  segment.device = block.device;
  segment.address = reinterpret_cast<size_t>(address);
  segment.stream = block.stream;
  segment.is_large = is_large(block.size);
  segment.total_size = segment.active_size = segment.requested_size = block.size;
  segment.allocated_size = is_live ? block.size : 0;
  auto& only = segment.blocks.emplace_back();
  only.size = only.requested_size = block.size;
  only.allocated = is_live;
  only.active = true;
  return segment;
}

}  // namespace

void* allocate(size_t size, DeviceIndex device, cudaStream_t stream, Charge charge) {
  if (size == 0) return nullptr;
  void* address = try_allocate(size, device, charge);
  if (address == nullptr) {
    make_room(device);
    address = try_allocate(size, device, charge);
  }
  if (address == nullptr) limit::throw_out_of_memory(device, size);
  {
    std::lock_guard guard(table.lock);
    table.live.emplace(address, Allocation{size, device, stream, {}});
    any_is_live = !table.live.empty();
  }
  tell_profiler(address, size, device);
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(address));
  }
  return address;
}

bool free(void* address) noexcept try {
  std::optional<Allocation> block = take(address);
  if (!block) return false;
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(address));
  }
  direct_stats::freed(block->device, block->size, address);
  if (const captures::NoCaptureGuard no_capture; no_capture) {
    give_back(address, *block);
  } else {
    std::lock_guard guard(table.lock);
    table.deferred.emplace_back(address, *block);
    any_deferred = true;
  }
  tell_profiler(address, -static_cast<int64_t>(block->size), block->device);
  return true;
} catch (const std::bad_alloc&) {
  return true;  // a free that cannot be deferred is never made
}

bool has_live_blocks() noexcept { return any_is_live; }
bool has_deferred_frees() noexcept { return any_deferred; }

void finish_deferred_frees() noexcept {
  if (!has_deferred_frees()) return;
  const captures::NoCaptureGuard no_capture;
  if (!no_capture) return;
  std::vector<std::pair<void*, Allocation>> due;
  {
    std::lock_guard guard(table.lock);
    due.swap(table.deferred);
    any_deferred = false;
  }
  for (const auto& [address, block] : due) give_back(address, block);
}

std::optional<size_t> size_of(const void* address) {
  std::lock_guard guard(table.lock);
  const auto found = table.live.find(address);
  return found == table.live.end() ? std::nullopt : std::optional(found->second.size);
}

bool record_stream(const void* address, c10::cuda::CUDAStream stream) {
  if (!any_is_live) return false;
  std::lock_guard guard(table.lock);
  const auto found = table.live.find(address);
  if (found == table.live.end()) return false;
  auto& others = found->second.other_devices;
  const DeviceIndex user = stream.device_index();
  if (user != found->second.device && std::count(others.begin(), others.end(), user) == 0) {
    others.push_back(user);
  }
  return true;
}

void append_segments(std::vector<caching::SegmentInfo>& segments) {
  std::lock_guard guard(table.lock);
  for (const auto& [address, block] : table.live) {
    segments.push_back(segment_of(address, block, true));
  }
  for (const auto& [address, block] : table.deferred) {
    segments.push_back(segment_of(address, block, false));
  }
}

}  // namespace memwatch::cuda::direct
