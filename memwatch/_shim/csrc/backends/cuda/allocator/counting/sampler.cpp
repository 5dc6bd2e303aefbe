#include "backends/cuda/allocator/counting/sampler.h"

#include <c10/cuda/CUDAFunctions.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#include "backends/cuda/allocator/uncached/limit.h"
#include "base/fork.h"
#include "base/threads.h"
#include "core/ledger.h"

namespace memwatch::cuda::sampler {
namespace {

constexpr std::chrono::milliseconds kPeriod(250);

struct Sampled {
  size_t capacity;
  int64_t retries;  // torch's count when it was last seen
};

struct State {
  // A sample can be stuck behind a thread that waits for the GPU or the GIL, so nobody waits for
  // this lock for long.
  TimedMutex<LockRank::kSampler> turn;
  std::vector<Sampled> devices;
  std::atomic<bool> is_on{false};
};
State& state = *new State;
thread_local bool has_turn_for_fork = false;

std::unique_lock<decltype(State::turn)> take_turn() {
  return {state.turn, std::chrono::system_clock::now() + std::chrono::seconds(1)};
}

// A child that frees a tensor takes the native lock, so a sample must not be holding it.
const ForkHandler fork_handler(
    LockRank::kSampler,
    [] {
      if (!state.is_on) return;
      auto turn = take_turn();
      has_turn_for_fork = turn.owns_lock();
      turn.release();
    },
    [](bool in_child) {
      if (std::exchange(has_turn_for_fork, false)) state.turn.unlock();
      if (!in_child) return;
      state.is_on = false;
      new (&state.turn) decltype(State::turn);
    });

void sample(DeviceIndex device) {
  Ledger& ledger = ledger_of(device);
  const Figures now = ledger.read(kLifetimeWindow);
  if (now.peak_reserved_bytes == 0 && now.ooms == 0) return;  // not in use
  const caching::DeviceStats stats = native->getDeviceStats(device);
  const double fraction = limit::peek_at_fraction(device);
  const int64_t seen = std::exchange(state.devices[device].retries, stats.num_alloc_retries);
  ledger.count_retries(std::max<int64_t>(0, stats.num_alloc_retries - seen));
  ledger.set_sampled(
      stats.inactive_split_bytes[0].current,
      fraction < 1 ? std::llround(fraction * state.devices[device].capacity) : kUnknown);
}

void sample_all() noexcept try {
  for (size_t device = 0; state.is_on && device < state.devices.size(); ++device) sample(device);
} catch (const std::exception&) {
  // The last figures stand until a later turn succeeds.
}

// torch's allocator is destroyed at exit, also when Python never gets to run its own handlers.
void halt() noexcept {
  if (state.is_on.exchange(false)) take_turn();
}

}  // namespace

void start() {
  if (!state.devices.empty()) return;
  std::vector<Sampled> devices;
  for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    devices.push_back(
        {properties.totalGlobalMem, native->getDeviceStats(device).num_alloc_retries});
  }
  state.devices = std::move(devices);
  std::atexit(halt);
  state.is_on = true;
  sample_now();
  threads::start([] {
    for (; state.is_on; sample_now()) std::this_thread::sleep_for(kPeriod);
  });
}

void stop() noexcept {
  sample_now();
  halt();
}

void sample_now() noexcept {
  if (!state.is_on) return;
  if (const auto turn = take_turn()) sample_all();
}

void reset_accumulated(DeviceIndex device) {
  const auto turn = take_turn();
  if (turn) sample_all();
  native->resetAccumulatedStats(device);
  if (turn && state.is_on) state.devices[device].retries = 0;
}

}  // namespace memwatch::cuda::sampler
