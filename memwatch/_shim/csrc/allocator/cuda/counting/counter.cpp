#include "allocator/cuda/counting/counter.h"

#include <c10/cuda/CUDAFunctions.h>

#include <mutex>

#include "allocator/cuda/counting/sampler.h"
#include "allocator/cuda/graph_pools/pools.h"
#include "allocator/cuda/graph_pools/retention.h"
#include "core/ledger.h"
#include "diagnostics/cuda/ooms.h"
#include "record/publisher.h"
#include "timeline/timeline.h"
#include "torch/cuda/native.h"
#include "torch/gauges.h"

namespace memwatch::cuda::counter {

std::atomic<bool> device_matters{false};

namespace {

constexpr int kNoDevice = -1;

// The device that all reports are about, for as long as there is only one.
std::atomic<int> sole_device{kNoDevice};
std::atomic<bool> addresses_are_needed{false};
// Set before the trace is attached, which takes each device's lock.
std::atomic<bool> is_tracing{false};

// Held to change any of these. Otherwise a thread could name a sole device after the change to the
// trace, and every other device's frees would be charged to it. It comes before torch's locks.
std::mutex& choosing = *new std::mutex;

// A report and its trace entry come from one thread, under one hold of the device's lock. Which of
// the two comes first depends on the action.
struct Pairing {
  int device = kNoDevice;  // from an entry that awaits its report
  int64_t bytes = 0;       // from a report that may await its entry
  const void* block = nullptr;
};
thread_local Pairing allocated_pairing;
thread_local Pairing reserved_pairing;
thread_local bool oom_was_observed = false;

int device_of_report(Pairing& pairing, int64_t bytes) noexcept {
  pairing.bytes = bytes;
  const int named = std::exchange(pairing.device, kNoDevice);
  return named != kNoDevice ? named : sole_device.load(std::memory_order_relaxed);
}

[[gnu::noinline]] void report_beside_pools(Ledger& ledger, int64_t bytes,
                                           const void* block) noexcept {
  if (retention::is_unparking()) return ledger.rebase_cached_allocated(bytes);
  retention::allocated_bytes_changed(ledger.set_cached_allocated(bytes, block));
}

inline void report_allocated(int device, int64_t bytes, const void* block) noexcept {
  if (device == kNoDevice) return;
  if (pools::are_followed.load(std::memory_order_relaxed)) {
    return report_beside_pools(ledger_of(device), bytes, block);
  }
  ledger_of(device).set_cached_allocated(bytes, block);
}

void on_allocated_bytes(int64_t bytes) noexcept {
  if (!is_tracing.load(std::memory_order_relaxed)) {  // and so no thread-local need be looked up
    return report_allocated(sole_device.load(std::memory_order_relaxed), bytes, nullptr);
  }
  const int device = device_of_report(allocated_pairing, bytes);
  report_allocated(device, bytes, std::exchange(allocated_pairing.block, nullptr));
}

void on_reserved_bytes(int64_t bytes) noexcept {
  const int device = device_of_report(reserved_pairing, bytes);
  if (device != kNoDevice) ledger_of(device).set_cached_reserved(bytes);
}

// While the trace is being attached, a total can reach a ledger by both ways, which does no harm.
void on_trace(const TraceEntry& entry) noexcept {
  const auto* const block = reinterpret_cast<const void*>(entry.addr_);
  switch (entry.action_) {
    case TraceEntry::ALLOC:
      allocated_pairing.block = block;
      allocated_pairing.device = entry.device_;
      break;
    case TraceEntry::FREE_REQUESTED:
      report_allocated(entry.device_, allocated_pairing.bytes, block);
      break;
    case TraceEntry::SEGMENT_FREE:
      reserved_pairing.device = entry.device_;
      break;
    case TraceEntry::SEGMENT_ALLOC:
    case TraceEntry::SEGMENT_MAP:
    case TraceEntry::SEGMENT_UNMAP:
      ledger_of(entry.device_).set_cached_reserved(reserved_pairing.bytes);
      break;
    default:
      break;
  }
}

// Call under `choosing`.
void name_devices_by_trace() {
  if (is_tracing) return;
  is_tracing = true;
  native->attachAllocatorTraceTracker(on_trace);
  sole_device = kNoDevice;
  device_matters = false;
}

void count_ooms() {
  native->attachOutOfMemoryObserver([](int64_t device, size_t size, size_t, size_t free_bytes) {
    oom_was_observed = true;
    count_oom(device, size, free_bytes);
  });
}

void wait_for_allocations_under_way() {
  if (!native->initialized()) return;
  for (int device = 0; device < c10::cuda::device_count(); ++device) native->getDeviceStats(device);
}

// Storages made so far keep the native allocator, and resize through it on any device, unseen by
// the shim.
void join_late() {
  std::lock_guard guard(choosing);
  const int device_count = c10::cuda::device_count();
  if (device_count > 1 || addresses_are_needed) {
    name_devices_by_trace();
  } else {
    sole_device = 0;
  }
  for (int device = 0; device < device_count; ++device) {
    const auto stats = native->getDeviceStats(device);
    ledger_of(device).begin_at({stats.allocated_bytes[0].current, stats.reserved_bytes[0].current},
                               stats.allocated_bytes[0].peak);
  }
  count_ooms();
}

std::once_flag devices_ready;

}  // namespace

void need_addresses() {
  std::lock_guard guard(choosing);
  addresses_are_needed = true;
  if (native != nullptr && native->initialized()) name_devices_by_trace();
}

void count_oom(int device, size_t size, size_t free_bytes) {
  ledger_of(device).count_oom(size);
  // The process may not live to see another tick.
  sampler::sample_now();
  publisher::publish_now();
  timeline::write_now();
  ooms::note(device, size, free_bytes);
}

void count_oom_if_unobserved(size_t size) noexcept try {
  if (std::exchange(oom_was_observed, false)) return;
  size_t free_bytes = 0;
  size_t capacity = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &capacity));
  count_oom(c10::cuda::current_device(), size, free_bytes);
} catch (const std::exception&) {
  // The job must get torch's own error.
}

void start() {
  gauges::listen("pytorch.CUDACachingAllocator.allocated_bytes",
                 gauges::calling<on_allocated_bytes>(), wait_for_allocations_under_way);
  gauges::listen("pytorch.CUDACachingAllocator.reserved_bytes",
                 gauges::calling<on_reserved_bytes>(), wait_for_allocations_under_way);
  if (native->initialized()) std::call_once(devices_ready, join_late);
}

void devices_are_ready() {
  std::call_once(devices_ready, [] {
    std::lock_guard guard(choosing);
    if (addresses_are_needed) {
      name_devices_by_trace();
    } else if (c10::cuda::device_count() > 1) {
      device_matters = true;
    } else {
      sole_device = 0;
    }
    count_ooms();
  });
}

[[gnu::noinline]] static void note_another_device() {
  const int device = c10::cuda::current_device();
  std::lock_guard guard(choosing);
  if (!device_matters) return;
  int sole = kNoDevice;
  if (!sole_device.compare_exchange_strong(sole, device) && sole != device) name_devices_by_trace();
}

void note_current_device() {
  DeviceIndex device = 0;
  const bool is_known = c10::cuda::GetDevice(&device) == cudaSuccess;
  if (!is_known || device != sole_device.load(std::memory_order_relaxed)) note_another_device();
}

}  // namespace memwatch::cuda::counter
