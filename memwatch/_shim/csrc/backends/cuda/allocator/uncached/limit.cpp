#include "backends/cuda/allocator/uncached/limit.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "backends/cuda/allocator/uncached/direct_stats.h"
#include "core/hooks.h"
#include "core/ledger.h"

namespace memwatch::cuda::limit {
namespace {

struct Limit {
  // Whether the native allocator holds a share, and no longer the fraction that the job set.
  std::atomic<bool> is_shared{false};
  double fraction = 1;
  size_t capacity = 0;
  size_t reserved = 0;

  size_t bytes() const { return static_cast<size_t>(fraction * static_cast<double>(capacity)); }
};

struct State {
  Mutex<LockRank::kMemoryFraction> mutex;  // torch's own fraction has no lock
  Limit limits[kMaxDevices];
  std::vector<caching::OutOfMemoryObserver> observers;
};
State& state = *new State;

// For a call that the job did not make, after which its tensors must not go to another GPU.
struct WithoutSideEffects {
  explicit WithoutSideEffects(DeviceIndex device) {
    if (kFractionSetsTheDevice) relaxed.emplace(), on_device.emplace(device);
  }
  std::optional<RelaxedCapture> relaxed;
  std::optional<c10::cuda::CUDAGuard> on_device;
};

void update_native_share(DeviceIndex device) {
  const WithoutSideEffects guarded(device);
  const Limit& limit = state.limits[device];
  const double taken = static_cast<double>(direct_stats::reserved_bytes(device)) / limit.capacity;
  native->setMemoryFraction(std::max(0.0, limit.fraction - taken), device);
}

void begin_sharing(DeviceIndex device) {
  Limit& limit = state.limits[device];
  if (limit.capacity == 0) {
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    limit.capacity = properties.totalGlobalMem;
  }
  limit.fraction = native->getMemoryFraction(device);
  limit.is_shared = true;
}

}  // namespace

double fraction(DeviceIndex device) {
  std::lock_guard guard(state.mutex);
  const double native_fraction = native->getMemoryFraction(device);  // which checks the device
  return state.limits[device].is_shared ? state.limits[device].fraction : native_fraction;
}

double peek_at_fraction(DeviceIndex device) {
  const WithoutSideEffects guarded(device);
  return fraction(device);
}

void set_fraction(DeviceIndex device, double fraction) {
  std::lock_guard guard(state.mutex);
  native->setMemoryFraction(fraction, device);
  state.limits[device].is_shared = false;
  if (fraction < 1 && direct_stats::reserved_bytes(device) > 0) {
    begin_sharing(device);
    update_native_share(device);
  }
}

void share_with_native(DeviceIndex device) noexcept try {
  if (!state.limits[device].is_shared) return;
  std::lock_guard guard(state.mutex);
  if (state.limits[device].is_shared) update_native_share(device);
} catch (const std::exception&) {
  // CUDA has failed or is shutting down, so nothing more will be allocated.
}

Reservation::Reservation(DeviceIndex device, size_t size) : device_(device) {
  Limit& limit = state.limits[device];
  // Asked each time, because the fraction can also come from torch's configuration.
  if (!limit.is_shared && native->getMemoryFraction(device) >= 1) return;
  std::lock_guard guard(state.mutex);
  if (!limit.is_shared) begin_sharing(device);
  const size_t taken = ledger_of(device).read(kLifetimeWindow).reserved_bytes + limit.reserved;
  granted_ = taken <= limit.bytes() && size <= limit.bytes() - taken;
  if (granted_) limit.reserved += size_ = size;
}

Reservation::~Reservation() {
  if (size_ == 0) return;
  {
    std::lock_guard guard(state.mutex);
    state.limits[device_].reserved -= size_;
  }
  share_with_native(device_);
}

void add_observer(caching::OutOfMemoryObserver observer) {
  std::lock_guard guard(state.mutex);
  state.observers.push_back(std::move(observer));
}

void throw_out_of_memory(DeviceIndex device, size_t size) {
  using c10::CachingAllocator::format_size;
  size_t free_bytes = 0;
  size_t capacity = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &capacity));
  std::unique_lock guard(state.mutex);
  const bool is_limited = state.limits[device].is_shared;
  const size_t allowed = is_limited ? state.limits[device].bytes() : capacity;
  const auto to_call = state.observers;
  guard.unlock();  // an observer may take the GIL

  direct_stats::ran_out(device);
  hooks.out_of_memory(device, size, free_bytes);
  const Figures now = ledger_of(device).read(kLifetimeWindow);
  c10::reportOutOfMemoryToProfiler(size, now.allocated_bytes, now.reserved_bytes,
                                   {c10::kCUDA, device});
  for (const auto& observer : to_call) observer(device, size, allowed, free_bytes);
  // Frameworks recognise an OOM by this wording, so it follows the native allocator's.
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
               static_cast<int>(device), " has a total capacity of ", format_size(capacity),
               " of which ", format_size(free_bytes), " is free. ",
               is_limited ? format_size(allowed) + " allowed; " : "", "Of the allocated memory ",
               format_size(now.allocated_bytes), " is allocated by PyTorch, and ",
               format_size(now.reserved_bytes - now.allocated_bytes),
               " is reserved by PyTorch but unallocated. Caching is off."));
}

}  // namespace memwatch::cuda::limit
