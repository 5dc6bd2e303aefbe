// Counts Ascend NPUs, through the tracker and the OOM observer of torch-npu's caching allocator.
//
// A cached block keeps torch-npu's deleter, since `record_stream` ignores a block with any other.
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "allocator/gaps.h"
#include "allocator/profiling/charging.h"
#include "api/bridge.h"
#include "backends/npu/tracker.h"
#include "base/fork.h"
#include "core/hooks.h"
#include "diagnostics/peak_tracker.h"
#include "torch/vtable.h"

namespace memwatch::npu {
namespace {

using caching::NPUAllocator;

constexpr int64_t kGranuleBytes = 512;

struct Torchs {
  std::atomic<NPUAllocator*>* current = nullptr;
  c10::DataPtr (*allocate)(NPUAllocator*, size_t);
  c10::DataPtr (*allocate_with_aligned)(const NPUAllocator*, size_t, size_t);
  void* (*raw_alloc)(NPUAllocator*, size_t);
  void* (*raw_alloc_with_stream)(NPUAllocator*, size_t, aclrtStream);
  void (*set_fraction)(NPUAllocator*, double, int);
  std::atomic<c10::DeleterFnPtr> free_uncached{nullptr};
} torchs;

std::vector<int64_t>& capacities = *new std::vector<int64_t>;  // by device
Tracker* trackers = nullptr;
// A child cannot use its parent's NPUs, and may have inherited a tracker's lock held.
bool is_forked_child = false;
const ForkHandler fork_handler([] { is_forked_child = trackers != nullptr; });

// What this thread has asked for. The tracker and the observer run on the same thread.
struct Request {
  Charge charge;
  int device = -1;  // once the allocator has traced the block, or has run out
  std::optional<int64_t> free_bytes{};
};
thread_local Request* this_request = nullptr;
thread_local aclrtStream stream_of_oom = nullptr;

Charge charge_for(size_t bytes, const void* caller) {
  if (is_observed) {
    for (size_t device = 0; device < capacities.size(); ++device) {
      PeakTracker::with(ledger_of(device), [](auto& tracker, auto&) { tracker.settle(); });
    }
  }
  return charging::for_new_block({static_cast<int64_t>(bytes), caller}, kGranuleBytes);
}

// A compiled graph's blocks can come by ways that make no request.
void on_trace(const caching::TraceEntry& entry) noexcept try {
  if (is_forked_child || static_cast<size_t>(entry.device_) >= capacities.size()) return;
  if (entry.action_ == caching::TraceEntry::OOM) stream_of_oom = entry.stream_;
  Charge charge;
  if (entry.action_ == caching::TraceEntry::ALLOC) {
    charge = this_request ? this_request->charge : charge_for(entry.size_, nullptr);
    if (this_request) this_request->device = entry.device_;
  }
  trackers[entry.device_].on_trace(entry, charge);
} catch (const std::exception&) {
  // The job has its block, and that matters more than the count.
}

// The report waits until the allocator has let go of its lock, and has finished trying again.
void on_out_of_memory(int64_t device, int64_t, int64_t, int64_t free_bytes) {
  if (this_request == nullptr) return;
  this_request->device = device;
  this_request->free_bytes = free_bytes;
}

void free_uncached(void* address) {
  for (size_t device = 0; device < capacities.size(); ++device) {
    ledger_of(device).free_direct(address, /*stays_reserved=*/false);
  }
  torchs.free_uncached.load()(address);
}

// With PYTORCH_NO_NPU_MEMORY_CACHING, a block comes straight from the driver and is not traced.
void count_if_uncached(c10::DataPtr& block, size_t bytes, Charge charge) {
  c10::DeleterFnPtr deleter = nullptr;
  torchs.free_uncached.compare_exchange_strong(deleter, block.get_deleter());
  if (block.compare_exchange_deleter(torchs.free_uncached, free_uncached)) {
    ledger_of(block.device().index()).allocate_direct(block.get(), bytes, charge);
  }
}

// With no caching there is no observer, and only the error's text has the driver's refusal.
void report_if_out_of_memory(const Request& request, size_t bytes,
                             const std::exception& error) noexcept try {
  if (request.free_bytes) return hooks.out_of_memory(request.device, bytes, *request.free_bytes);
  if (std::strstr(error.what(), "207001") == nullptr) return;
  const int device = c10::impl::VirtualGuardImpl(c10::kPrivateUse1).getDevice().index();
  hooks.out_of_memory(device, bytes, allocator->getMemoryInfo(device).first);
} catch (const std::exception&) {
  // The job must get torch's own error.
}

template <class Allocate>
auto counted(size_t bytes, const void* caller, Allocate allocate) {
  Request request{charge_for(bytes, caller)};
  Request* const outer = std::exchange(this_request, &request);
  try {
    auto block = allocate();
    this_request = outer;
    if (request.device >= 0) {
      trackers[request.device].catch_up();
    } else if constexpr (std::is_same_v<decltype(block), c10::DataPtr>) {
      if (block) count_if_uncached(block, bytes, request.charge);
    }
    return block;
  } catch (const std::exception& error) {
    this_request = outer;
    report_if_out_of_memory(request, bytes, error);
    throw;
  }
}

c10::DataPtr allocate(NPUAllocator* self, size_t bytes) {
  return counted(bytes, __builtin_return_address(0), [&] { return torchs.allocate(self, bytes); });
}

c10::DataPtr allocate_with_aligned(const NPUAllocator* self, size_t bytes, size_t alignment) {
  return counted(bytes, __builtin_return_address(0),
                 [&] { return torchs.allocate_with_aligned(self, bytes, alignment); });
}

void* raw_alloc(NPUAllocator* self, size_t bytes) {
  return counted(bytes, __builtin_return_address(0), [&] { return torchs.raw_alloc(self, bytes); });
}

void* raw_alloc_with_stream(NPUAllocator* self, size_t bytes, aclrtStream stream) {
  return counted(bytes, __builtin_return_address(0),
                 [&] { return torchs.raw_alloc_with_stream(self, bytes, stream); });
}

void set_fraction(NPUAllocator* self, double fraction, int device) {
  torchs.set_fraction(self, fraction, device);
  if (static_cast<size_t>(device) >= capacities.size()) return;
  const int64_t limit = fraction < 1 ? std::llround(fraction * capacities[device]) : kUnknown;
  ledger_of(device).set_sampled(kUnknown, limit);
}

std::vector<caching::SegmentInfo> segments() {
  return allocator ? allocator->snapshot().segments : std::vector<caching::SegmentInfo>{};
}

struct NpuBackend final : Backend {
  constexpr NpuBackend() : Backend("npu", 0, static_cast<int>(c10::kPrivateUse1)) {}

  bool is_displaced() const noexcept override {
    return torchs.current != nullptr && *torchs.current != allocator;
  }
  std::vector<Gap> gaps(int space) const override { return gaps::read(space, segments()); }
  int64_t current_stream(int) const override { return reinterpret_cast<int64_t>(stream_of_oom); }
  bool has_expandable_segments() const override {
    const auto all = segments();
    return std::any_of(all.begin(), all.end(), [](const auto& each) { return each.is_expandable; });
  }
};
constexpr NpuBackend kNpuBackend;

void add_npus() { add_backend(kNpuBackend); }

// Call once, when torch-npu has been initialised, since it attaches trackers to each device.
// Throws, with a message for the user, if it cannot count.
void start_counting(const std::string& library_path, std::vector<int64_t> capacity_by_device) {
  void* const library = dlopen(library_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  auto* const current = static_cast<std::atomic<NPUAllocator*>*>(
      library ? dlsym(library, "_ZN7c10_npu19NPUCachingAllocator9allocatorE") : nullptr);
  torchs.current = current;  // so that the figures are unknown if this throws
  if (current == nullptr || current->load()->name() != "native") {
    throw std::runtime_error(
        "memwatch works with torch-npu's own caching allocator only. Remove the job's allocator to "
        "count NPU memory.");
  }
  allocator = *current;
  capacities = std::move(capacity_by_device);
  trackers = new Tracker[capacities.size()];
  const auto older_segments = segments();
  for (size_t device = 0; device < capacities.size(); ++device) {
    trackers[device].begin(device, older_segments);
  }
  allocator->attachAllocatorTraceTracker(on_trace);
  allocator->attachOutOfMemoryObserver(on_out_of_memory);

  vtable::Copy<NPUAllocator> table(*allocator);
  torchs.allocate = table.replace(&NPUAllocator::allocate, allocate);
  torchs.allocate_with_aligned =
      table.replace(&NPUAllocator::allocate_with_aligned, allocate_with_aligned);
  torchs.raw_alloc = table.replace(&NPUAllocator::raw_alloc, raw_alloc);
  torchs.raw_alloc_with_stream =
      table.replace(&NPUAllocator::raw_alloc_with_stream, raw_alloc_with_stream);
  torchs.set_fraction = table.replace(&NPUAllocator::setMemoryFraction, set_fraction);
  table.install();
}

MEMWATCH_EXPORT(add_npus, add_npus, api::Gil::kHeld);
MEMWATCH_EXPORT(count_npus, start_counting, api::Gil::kHeld);

}  // namespace
}  // namespace memwatch::npu
