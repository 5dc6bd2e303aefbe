// Counts what torch's cudaMallocAsync allocator hands out.
//
// That allocator has no gauge, tracker or observer, so it gets a virtual table of its own. Each
// replaced method calls torch's first, and only counts.
#include <c10/cuda/CUDAGuard.h>

#include <cmath>

#include "api/bridge.h"
#include "backends/cuda/allocator/sampler.h"
#include "backends/cuda/charges.h"
#include "backends/cuda/malloc_async/pool.h"
#include "backends/cuda/outcome.h"
#include "base/fork.h"
#include "core/hooks.h"
#include "torch/vtable.h"

namespace memwatch::cuda::malloc_async {
namespace {

using caching::CUDAAllocator;

struct Torchs {
  CUDAAllocator* allocator = nullptr;
  c10::DeleterFnPtr free;
  c10::DataPtr (*allocate)(CUDAAllocator*, size_t);
  void* (*raw_alloc)(CUDAAllocator*, size_t);
  void* (*raw_alloc_with_stream)(CUDAAllocator*, size_t, cudaStream_t);
  void (*empty_cache)(CUDAAllocator*, MempoolId_t);
  void (*set_fraction)(CUDAAllocator*, double, DeviceIndex);
  void (*record_stream)(CUDAAllocator*, const c10::DataPtr&, c10::cuda::CUDAStream);
  void (*begin_capture)(CUDAAllocator*, DeviceIndex, MempoolId_t, captures::Filter);
  void (*end_capture)(CUDAAllocator*, DeviceIndex, MempoolId_t);
} torchs;

Pool driver_pools[kMaxDevices];
std::atomic<int> device_count{0};  // up to the highest whose pool is open
// A captured block is the graph's, and is not in the pool. Asking about the pool can spoil a
// capture. torch never says that a failed capture has ended, so the stream has the last word.
std::atomic<bool> may_be_capturing{false};
std::atomic<cudaStream_t> capturing_stream{nullptr};
// A child cannot use CUDA, and may have inherited a pool's lock held.
const ForkHandler fork_handler([] { device_count = 0; });

template <class Action>
void for_each_open_pool(Action action) {
  for (int device = 0; device < device_count; ++device) {
    if (driver_pools[device].is_open()) action(driver_pools[device]);
  }
}

void read_the_driver() noexcept {
  if (!may_be_capturing) for_each_open_pool([](Pool& pool) { pool.read_the_driver(); });
}

void read_limit(DeviceIndex device) noexcept try {
  const c10::cuda::CUDAGuard on_device(device);
  const RelaxedCapture relaxed;
  cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  const double fraction = torchs.allocator->getMemoryFraction(device);
  const int64_t limit =
      fraction < 1 ? std::llround(fraction * properties.totalGlobalMem) : kUnknown;
  ledger_of(device).set_sampled(kUnknown, limit);
} catch (const std::exception&) {
  // The limit stays unknown.
}

[[gnu::noinline]] void open_pool(DeviceIndex device, int64_t older_bytes) noexcept {
  driver_pools[device].open(device, older_bytes);
  int count = device_count;
  while (count <= device && !device_count.compare_exchange_weak(count, device + 1)) continue;
}

// It leaves the ledger first, since another thread may get the address as soon as torch has it.
[[gnu::hot, gnu::flatten]] void counted_free(void* address) {
  for (int device = 0; device < device_count; ++device) {
    if (driver_pools[device].is_open() && driver_pools[device].remove(address)) break;
  }
  torchs.free(address);
}

DeviceIndex device_of(const c10::DataPtr& block) { return block.device().index(); }
DeviceIndex device_of(const void*) { return c10::cuda::current_device(); }

[[gnu::noinline]] void count_with_care(DeviceIndex device, const void* address, size_t bytes,
                                       Charge charge, const cudaStream_t* stream) {
  const bool may_capture = may_be_capturing;
  if (may_capture && is_capturing(stream ? *stream : c10::cuda::getCurrentCUDAStream().stream())) {
    return;
  }
  Pool& pool = driver_pools[device];
  if (!pool.is_open()) open_pool(device, 0);
  if (!pool.is_open()) return;
  if (!may_capture || !is_capturing(capturing_stream)) pool.read_the_driver(bytes);
  pool.add(address, bytes, charge);
}

// A null `stream` is the current one.
template <class Allocate>
[[gnu::always_inline]] inline auto counted(size_t bytes, const void* caller,
                                           const cudaStream_t* stream, Allocate allocate) try {
  const Charge charge = charge_for(bytes, caller, /*granule=*/1);
  auto block = allocate();
  if (const void* const address = address_of(block); likely(address != nullptr)) {
    const DeviceIndex device = device_of(block);
    Pool& pool = driver_pools[device];
    const bool is_ordinary = !may_be_capturing.load(std::memory_order_relaxed) && pool.is_open();
    if (unlikely(!is_ordinary || !pool.add_quickly(address, bytes, charge))) {
      count_with_care(device, address, bytes, charge, stream);
    }
  }
  return block;
} catch (const c10::OutOfMemoryError&) {
  report_oom(bytes);
  throw;
}

[[gnu::hot, gnu::flatten]] c10::DataPtr allocate(CUDAAllocator* self, size_t bytes) {
  c10::DataPtr block = counted(bytes, __builtin_return_address(0), nullptr,
                               [&] { return torchs.allocate(self, bytes); });
  (void)block.compare_exchange_deleter(torchs.free, counted_free);
  return block;
}

void* raw_alloc(CUDAAllocator* self, size_t bytes) {
  return counted(bytes, __builtin_return_address(0), nullptr,
                 [&] { return torchs.raw_alloc(self, bytes); });
}

void* raw_alloc_with_stream(CUDAAllocator* self, size_t bytes, cudaStream_t stream) {
  return counted(bytes, __builtin_return_address(0), &stream,
                 [&] { return torchs.raw_alloc_with_stream(self, bytes, stream); });
}

void raw_delete(CUDAAllocator*, void* address) { counted_free(address); }
c10::DeleterFnPtr raw_deleter(const CUDAAllocator*) { return counted_free; }

// A torch that compares deleters here must see its own. With no context, the copy frees nothing.
void record_stream(CUDAAllocator* self, const c10::DataPtr& block, c10::cuda::CUDAStream stream) {
  if (block.get_deleter() != counted_free) return torchs.record_stream(self, block, stream);
  torchs.record_stream(self, {block.get(), nullptr, torchs.free, block.device()}, stream);
}

void empty_cache(CUDAAllocator* self, MempoolId_t pool) {
  read_the_driver();  // for the peak of a scope that stays below the pool's high
  torchs.empty_cache(self, pool);
  read_the_driver();
}

void set_fraction(CUDAAllocator* self, double fraction, DeviceIndex device) {
  torchs.set_fraction(self, fraction, device);
  read_limit(device);
}

void begin_capture(CUDAAllocator* self, DeviceIndex device, MempoolId_t pool,
                   captures::Filter filter) {
  torchs.begin_capture(self, device, pool, std::move(filter));
  const auto stream = c10::cuda::getCurrentCUDAStream(device);
  capturing_stream = is_external(stream) ? nullptr : stream.stream();  // which may be destroyed
  may_be_capturing = true;
}

void end_capture(CUDAAllocator* self, DeviceIndex device, MempoolId_t pool) {
  torchs.end_capture(self, device, pool);
  may_be_capturing = false;
}

struct AsyncBackend final : Backend {
  constexpr AsyncBackend() : Backend("cuda", 0, static_cast<int>(c10::kCUDA)) {}

  bool is_displaced() const noexcept override { return caching::get() != torchs.allocator; }
  void note_workspaces() const override { cuda::note_workspaces(); }
  void start_sampling() const override { sampler::start(read_the_driver); }
  void sample_now() const override { read_the_driver(); }
  void stop_sampling() const override { sampler::stop(); }
  Outside outside(int space) const override { return outside::read(space); }
  void catch_up() const override { read_the_driver(); }
};
constexpr AsyncBackend kAsyncBackend;

// torch's statistics open no context on a device that is not in use.
void take_in_older_blocks() {
  for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    const auto stats = torchs.allocator->getDeviceStats(device);
    if (stats.reserved_bytes[0].peak == 0) continue;
    const c10::cuda::CUDAGuard on_device(device);
    open_pool(device, stats.allocated_bytes[0].current);
    read_limit(device);
  }
  read_the_driver();
}

// Safe to repeat. Throws, with a message for the user, if it cannot count.
void start_counting() {
  if (torchs.allocator != nullptr) return;
  CUDAAllocator& allocator = *caching::get();
  if (allocator.name() != "cudaMallocAsync") {
    throw std::runtime_error("The job has replaced torch's cudaMallocAsync allocator.");
  }
  torchs.allocator = &allocator;
  torchs.free = allocator.raw_deleter();
  add_backend(kAsyncBackend);
  if (allocator.initialized()) take_in_older_blocks();

  using RecordStream = void (CUDAAllocator::*)(const c10::DataPtr&, c10::cuda::CUDAStream);
  vtable::Copy<CUDAAllocator> table(allocator);
  torchs.allocate = table.replace(&CUDAAllocator::allocate, allocate);
  torchs.raw_alloc = table.replace(&CUDAAllocator::raw_alloc, raw_alloc);
  torchs.raw_alloc_with_stream =
      table.replace(&CUDAAllocator::raw_alloc_with_stream, raw_alloc_with_stream);
  table.replace(&CUDAAllocator::raw_delete, raw_delete);
  table.replace(&CUDAAllocator::raw_deleter, raw_deleter);
  torchs.record_stream = table.replace<RecordStream>(&CUDAAllocator::recordStream, record_stream);
  torchs.empty_cache = table.replace(&CUDAAllocator::emptyCache, empty_cache);
  torchs.set_fraction = table.replace(&CUDAAllocator::setMemoryFraction, set_fraction);
  torchs.begin_capture = table.replace(&CUDAAllocator::beginAllocateToPool, begin_capture);
  torchs.end_capture = table.replace(&CUDAAllocator::endAllocateToPool, end_capture);
  table.install();
}

MEMWATCH_EXPORT(count_cuda_malloc_async, start_counting, api::Gil::kHeld);

}  // namespace
}  // namespace memwatch::cuda::malloc_async
