#include "allocator/profiling/charging.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/fork.h"
#include "base/python.h"
#include "torch/autograd.h"

namespace memwatch::charging {
namespace {

using Clock = std::chrono::steady_clock;

struct Thread {
  site_finder::Context context;
  site_finder::Request last_request{0, nullptr};
  // A thread's first blocks are all exact, so that a short script's profile is, and a model's
  // weights.
  int exact_blocks_left = 1 << 14;
  uint32_t id = 0;  // a later thread may get the same one, as in a server with one for each request
  uint64_t random = 0;  // of its own, so that the job's generators are untouched

  [[gnu::cold, gnu::noinline]] void start() noexcept {
    id = pthread_self() * 0x9e3779b97f4a7c15 >> 32;
    context.modes = &c10::AutogradState::get_tls_state();
    context.autograd_thread = at::RecordFunction::currentThreadId();
    // Threads and ranks that drew alike would all make the same error.
    const uint64_t process = getpid(), time = Clock::now().time_since_epoch().count();
    random = (process << 40 ^ reinterpret_cast<uintptr_t>(this) ^ time) * 0x9e3779b97f4a7c15;
  }

  bool draws(int64_t bytes) noexcept {
    random = random * 6364136223846793005 + 1442695040888963407;
    return static_cast<int64_t>((random >> 40) % kSamplingBytes) < bytes;
  }
};
thread_local Thread this_thread;

RareFlag is_paused;
std::atomic<Clock::time_point> pause_ends;
std::atomic<bool> pauses_backward{false};
std::atomic<pthread_t> paused_threads[64];

const ForkHandler fork_handler([] {
  this_thread.random = 0;
  is_paused = false;
  for (auto& slot : paused_threads) slot = 0;
});

// A thread that holds the GIL is let through, since the search could not end without it.
[[gnu::cold, gnu::noinline]] void wait_for_the_pause() noexcept {
  if (holds_the_gil() || (!pauses_backward && autograd::is_in_backward())) return;
  const auto slot =
      std::find_if(std::begin(paused_threads), std::end(paused_threads), [](auto& own) {
        pthread_t nobody = 0;
        return own.compare_exchange_strong(nobody, pthread_self());
      });
  while (is_paused && Clock::now() < pause_ends.load()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (slot != std::end(paused_threads)) *slot = 0;
}

[[gnu::noinline]] ProfileMode mode_after_any_pause() noexcept {
  if (is_paused) wait_for_the_pause();
  return is_observed ? ProfileMode::kExact : profile_mode.load();
}

}  // namespace

sites::TextId set_optimizer(sites::TextId optimizer) noexcept {
  return std::exchange(this_thread.context.optimizer, optimizer);
}

void pause_for(std::chrono::nanoseconds longest) noexcept {
  pause_ends = Clock::now() + longest;
  pauses_backward = false;
  is_paused = longest.count() > 0;
}

void pause_backward_too() noexcept { pauses_backward = true; }

bool is_thread_paused(pthread_t thread) noexcept {
  return std::count(std::begin(paused_threads), std::end(paused_threads), thread) != 0;
}

bool is_needed() noexcept { return profile_mode != ProfileMode::kOff || is_observed || is_paused; }

Charge for_new_block(site_finder::Request request, int64_t granule) noexcept {
  const ProfileMode mode =
      RareFlag::any() ? mode_after_any_pause() : profile_mode.load(std::memory_order_relaxed);
  if (unlikely(mode == ProfileMode::kOff) || unlikely(request.bytes <= 0)) return {};

  Thread* thread = &this_thread;
  asm("" : "+r"(thread));  // or the compiler would look the thread-local up at each use
  if (unlikely(thread->random == 0)) thread->start();
  thread->last_request = request;
  site_finder::Context& context = thread->context;
  const uint64_t next_node = at::sequence_number::peek();
  context.new_nodes = next_node - std::exchange(context.next_node, next_node);
  const bool is_early = unlikely(thread->exact_blocks_left > 0) && thread->exact_blocks_left--;
  const bool is_exact =
      is_early | (mode == ProfileMode::kExact) | (request.bytes >= kSamplingBytes);
  const bool is_chosen = is_exact | thread->draws((request.bytes + granule - 1) & -granule);
  // However small a node's output, its backward may be large, and will ask for its site.
  if (unlikely(!is_chosen & (context.new_nodes == 0))) return {};
  const SiteId site = site_finder::find(thread->last_request, context);
  return {is_chosen ? site : kNoSite, !is_exact, thread->id};
}

SiteId site_of_last_request(int64_t& bytes) noexcept {
  Thread& thread = this_thread;
  if (profile_mode == ProfileMode::kOff || thread.last_request.bytes == 0) return kNoSite;
  bytes = thread.last_request.bytes;
  return site_finder::find({bytes, thread.last_request.caller}, thread.context);
}

SiteId site_of_this_thread() noexcept {
  if (profile_mode == ProfileMode::kOff) return kNoSite;
  if (this_thread.random == 0) this_thread.start();
  site_finder::Context context = this_thread.context;
  context.new_nodes = 0;
  return site_finder::find({0, nullptr}, context);
}

}  // namespace memwatch::charging
