#include "backends/cuda/allocator/sampler.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "base/fork.h"
#include "base/threads.h"

namespace memwatch::cuda::sampler {
namespace {

constexpr std::chrono::milliseconds kPeriod(250);

struct State {
  Turn::mutex_type turn;
  void (*take_sample)() noexcept = nullptr;
  std::atomic<bool> is_on{false};
};
State& state = *new State;
thread_local bool has_turn_for_fork = false;

// A child that frees a tensor takes the allocator's lock, so a sample must not be holding it.
const ForkHandler fork_handler(
    LockRank::kSampler,
    [] {
      if (!state.is_on) return;
      Turn turn = take_turn();
      has_turn_for_fork = turn.owns_lock();
      turn.release();
    },
    [](bool in_child) {
      if (std::exchange(has_turn_for_fork, false)) state.turn.unlock();
      if (!in_child) return;
      state.is_on = false;
      new (&state.turn) Turn::mutex_type;
    });

// torch's allocator is destroyed at exit, also when Python never gets to run its own handlers.
void halt() noexcept {
  if (state.is_on.exchange(false)) take_turn();
}

}  // namespace

void start(void (*take_sample)() noexcept) {
  if (state.take_sample != nullptr) return;
  state.take_sample = take_sample;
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
  const Turn turn = take_turn();
  if (turn && state.is_on) state.take_sample();
}

Turn take_turn() {
  return {state.turn, std::chrono::system_clock::now() + std::chrono::seconds(1)};
}

bool is_on() noexcept { return state.is_on; }

}  // namespace memwatch::cuda::sampler
