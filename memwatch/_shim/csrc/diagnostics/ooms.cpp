#include "diagnostics/ooms.h"

#include <atomic>
#include <chrono>
#include <future>
#include <mutex>
#include <optional>
#include <string>

#include "allocator/profiling/charging.h"
#include "base/python.h"
#include "base/threads.h"
#include "core/profile.h"
#include "torch/autograd.h"

namespace memwatch::ooms {
namespace {

using Clock = std::chrono::steady_clock;

// A job that catches OOMs in a loop pays for one report, and then for ever fewer.
constexpr std::chrono::seconds kFirstPause(30), kLongestPause(3600);
// The job must not go on while the search holds its tensors, so it waits for as long as the
// reporter is getting on. That may be stuck behind a thread that holds the GIL and wants a lock
// that the one with the OOM holds, or on a file system that hangs.
constexpr std::chrono::seconds kLongestStall(3), kLongestWait(30);
constexpr std::chrono::milliseconds kLeastWork(30);  // more than asking for the GIL in vain takes

struct State {
  SpinLock<LockRank::kLeaf> lock;
  Reporter reporter = nullptr;
  std::optional<Oom> reported, unreported;
  Clock::time_point next_report;
  std::chrono::seconds pause = kFirstPause;
  std::atomic<int> waiting{0};
};
State& state = *new State;

// A convolution tries cuDNN's workspaces from the largest down, and catches the OOMs itself. Its
// tensors come through functions named for empty or resize, and its workspaces do not.
bool is_for_a_convolutions_workspace(const NativeStack& stack) {
  for (const std::string& symbol : stack.symbols()) {
    const auto has = [&](const char* word) { return symbol.find(word) != std::string::npos; };
    if (has("empty") || has("resize")) return false;
    if (has("convolution")) return true;
  }
  return false;
}

bool is_report_due() noexcept {
  std::lock_guard guard(state.lock);
  return Clock::now() >= state.next_report;
}

// On a thread of its own, where none of the job's modes, tracers or signal handlers apply.
void report(Reporter reporter) {
  struct Progress {
    std::promise<clockid_t> clock;
    threads::Event end;
  };
  const auto progress = std::make_shared<Progress>();
  struct Waiting {
    Waiting() { ++state.waiting; }
    ~Waiting() { --state.waiting; }
  } const waiting;
  try {
    threads::start([=] {
      clockid_t clock = CLOCK_THREAD_CPUTIME_ID;
      pthread_getcpuclockid(pthread_self(), &clock);
      progress->clock.set_value(clock);
      reporter();
      progress->end.set();
    });
  } catch (const std::system_error&) {
    return;
  }
  void* const python = holds_the_gil() ? PyEval_SaveThread() : nullptr;
  const clockid_t clock = progress->clock.get_future().get();
  const auto deadline = Clock::now() + kLongestWait;
  for (std::chrono::nanoseconds worked{};
       !progress->end.wait_until(Clock::now() + kLongestStall);) {
    const auto earlier = std::exchange(worked, threads::time_worked(clock));
    if (worked - earlier < kLeastWork || Clock::now() > deadline) break;
  }
  if (python != nullptr) PyEval_RestoreThread(python);
}

}  // namespace

void set_reporter(Reporter reporter) noexcept {
  std::lock_guard guard(state.lock);
  state.reporter = reporter;
}

Oom read(int device) {
  Ledger& ledger = current_ledger_of(device);
  Oom oom{{},
          profile::read(device, Composition::kNow),
          ledger.read_sites(Composition::kEverAllocated),
          ledger.read_sites(Composition::kHighs)};
  Facts& facts = oom.facts;
  for (SiteUsage& usage : oom.now.sites) {
    facts.kept_bytes += profile::kept_bytes(usage);
    usage.earlier_bytes = 0;  // the rules take each site whole, and have the blocks' ages
  }
  facts.device = device;
  facts.unix_ns =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  facts.thread = pthread_self();
  facts.step_ends = ledger.with_composition([](auto& sites) { return sites.step_ends(); });
  facts.has_expandable_segments = backend_of(device).has_expandable_segments();
  ledger.read_all(facts.figures, facts.details, facts.floors);
  return oom;
}

void note(int device, size_t requested_bytes, size_t free_bytes) try {
  Oom oom = read(device);
  Facts& facts = oom.facts;
  facts.requested_bytes = requested_bytes;
  facts.free_bytes = free_bytes;
  facts.is_in_backward = autograd::is_in_backward();
  facts.is_recorded = autograd::is_recording();
  oom.stack = NativeStack::of_this_thread();
  facts.is_likely_retried = is_report_due() && is_for_a_convolutions_workspace(oom.stack);
  facts.site = oom.now.site = charging::site_of_last_request(facts.tensor_bytes);
  facts.stream = backend_of(device).current_stream(device);
  Reporter reporter = nullptr;
  {
    std::lock_guard guard(state.lock);
    if (state.reporter == nullptr || facts.is_likely_retried || Clock::now() < state.next_report) {
      state.unreported = std::move(oom);
      return;
    }
    reporter = state.reporter;
    state.reported = std::move(oom);
    state.unreported.reset();
    state.next_report = Clock::now() + state.pause;
    state.pause = std::min(2 * state.pause, kLongestPause);
  }
  report(reporter);
} catch (const std::exception&) {
  // The job must get torch's own error.
}

bool is_waiting() noexcept { return state.waiting > 0; }

std::optional<Oom> take(bool being_reported) noexcept {
  std::lock_guard guard(state.lock);
  return std::exchange(being_reported ? state.reported : state.unreported, {});
}

}  // namespace memwatch::ooms
