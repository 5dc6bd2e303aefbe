#include "allocator/cuda/counting/sampler.h"

#include <c10/cuda/CUDAFunctions.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include "allocator/cuda/uncached/limit.h"
#include "base/threads.h"
#include "core/ledger.h"

namespace memwatch::cuda::sampler {
namespace {

constexpr std::chrono::milliseconds kPeriod(250);

struct Sampled {
  size_t capacity;
  int64_t retries;  // torch's count when it was last seen
};
auto& sampled = *new std::vector<Sampled>;
std::atomic<bool> is_on{false};

// Lock order: before the native allocator's. A sample can be stuck behind a thread that waits for
// the GPU or the GIL, so nobody waits for this lock for long.
std::timed_mutex* turn_mutex = new std::timed_mutex;
thread_local bool has_turn_for_fork = false;

std::unique_lock<std::timed_mutex> take_turn() {
  return {*turn_mutex, std::chrono::system_clock::now() + std::chrono::seconds(1)};
}

void sample(DeviceIndex device) {
  Ledger& ledger = ledger_of(device);
  const Figures now = ledger.read(kLifetimeWindow);
  if (now.peak_reserved_bytes == 0 && now.ooms == 0) return;  // not in use
  const caching::DeviceStats stats = native->getDeviceStats(device);
  const double fraction = limit::peek_at_fraction(device);
  const int64_t seen = std::exchange(sampled[device].retries, stats.num_alloc_retries);
  ledger.count_retries(std::max<int64_t>(0, stats.num_alloc_retries - seen));
  ledger.set_sampled(stats.inactive_split_bytes[0].current,
                     fraction < 1 ? std::llround(fraction * sampled[device].capacity) : kUnknown);
}

void sample_all() noexcept try {
  for (size_t device = 0; is_on && device < sampled.size(); ++device) sample(device);
} catch (const std::exception&) {
  // The last figures stand until a later turn succeeds.
}

// torch's allocator is destroyed at exit, also when Python never gets to run its own handlers.
void halt() noexcept {
  if (is_on.exchange(false)) take_turn();
}

}  // namespace

void start() {
  if (!sampled.empty()) return;
  std::vector<Sampled> devices;
  for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    devices.push_back(
        {properties.totalGlobalMem, native->getDeviceStats(device).num_alloc_retries});
  }
  sampled = std::move(devices);
  std::atexit(halt);
  is_on = true;
  sample_now();
  threads::start([] {
    for (; is_on; sample_now()) std::this_thread::sleep_for(kPeriod);
  });
}

void stop() noexcept {
  sample_now();
  halt();
}

void sample_now() noexcept {
  if (!is_on) return;
  if (const auto turn = take_turn()) sample_all();
}

void reset_accumulated(DeviceIndex device) {
  const auto turn = take_turn();
  if (turn) sample_all();
  native->resetAccumulatedStats(device);
  if (turn && is_on) sampled[device].retries = 0;
}

// A child that frees a tensor takes the native lock, so a sample must not be holding it.
void before_fork() noexcept {
  if (!is_on) return;
  auto turn = take_turn();
  has_turn_for_fork = turn.owns_lock();
  turn.release();
}

void after_fork(bool in_child) noexcept {
  if (std::exchange(has_turn_for_fork, false)) turn_mutex->unlock();
  if (in_child) {
    is_on = false;
    turn_mutex = new std::timed_mutex;
  }
}

}  // namespace memwatch::cuda::sampler
