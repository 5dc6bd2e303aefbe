#include "backends/cuda/allocator/counting/sampled_stats.h"

#include <c10/cuda/CUDAFunctions.h>

#include <cmath>
#include <vector>

#include "backends/cuda/allocator/sampler.h"
#include "backends/cuda/allocator/uncached/limit.h"
#include "core/ledger.h"

namespace memwatch::cuda::sampled_stats {
namespace {

struct Sampled {
  size_t capacity;
  int64_t retries;  // torch's count when it was last seen
};
std::vector<Sampled>& devices = *new std::vector<Sampled>;  // guarded by the sampler's turn

void sample(DeviceIndex device) {
  Ledger& ledger = ledger_of(device);
  const Figures now = ledger.read(kLifetimeWindow);
  if (now.peak_reserved_bytes == 0 && now.ooms == 0) return;  // not in use
  const caching::DeviceStats stats = native->getDeviceStats(device);
  const double fraction = limit::peek_at_fraction(device);
  const int64_t seen = std::exchange(devices[device].retries, stats.num_alloc_retries);
  ledger.count_retries(std::max<int64_t>(0, stats.num_alloc_retries - seen));
  ledger.set_sampled(stats.inactive_split_bytes[0].current,
                     fraction < 1 ? std::llround(fraction * devices[device].capacity) : kUnknown);
}

void sample_all() noexcept try {
  for (size_t device = 0; sampler::is_on() && device < devices.size(); ++device) sample(device);
} catch (const std::exception&) {
  // The last figures stand until a later turn succeeds.
}

}  // namespace

void start() {
  if (!devices.empty()) return;
  std::vector<Sampled> found;
  for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    found.push_back({properties.totalGlobalMem, native->getDeviceStats(device).num_alloc_retries});
  }
  devices = std::move(found);
  sampler::start(sample_all);
}

void reset_accumulated(DeviceIndex device) {
  const sampler::Turn turn = sampler::take_turn();
  if (turn) sample_all();
  native->resetAccumulatedStats(device);
  if (turn && sampler::is_on()) devices[device].retries = 0;
}

}  // namespace memwatch::cuda::sampled_stats
