// What the library exports for spans, charges and timelines.
#include "api/bridge.h"
#include "api/hooks.h"
#include "api/readings.h"
#include "core/accounts.h"
#include "core/ledger.h"
#include "timeline/autograd_spans.h"
#include "timeline/nvtx.h"
#include "timeline/span_stack.h"
#include "timeline/timeline.h"

#ifdef MEMWATCH_CUDA
#include "allocator/cuda/counting/late_start.h"
#include "timeline/cuda/timing.h"
#endif

namespace memwatch::api {
namespace {

constexpr size_t kMaxTitleBytes = 100;  // as in timeline/perfetto.cpp
constexpr size_t kMaxMarkBytes = 2000;

void start_charging() {
#ifdef MEMWATCH_CUDA
  cuda::late_start::need_trace();
#endif
  is_charging = true;
}

void start_nvtx() {
  hooks.levels_changed.set(show_levels);
  nvtx::start();
}

template <bool kIsScope>
Label label_of(const Text& text) try {
  return labels::intern(text.cut_to(labels::kMaxBytes), kIsScope);
} catch (const std::exception&) {
  return kOthers;
}

// What enter_module() takes. Given kNoModule instead, it says whether a key is needed.
uint32_t module_key(const Text& name, bool is_wrapper) {
  return 2 * label_of<false>(name) + is_wrapper;
}

spans::Place enter_module(uint32_t key) { return spans::enter_module(key / 2, key % 2); }

// Takes the id() of a code object, which begins with its count of references. Keep it alive.
void note_closure(const uint32_t* code) { current_account.closure = {code, *code}; }

// The module or scope, and the phase.
std::tuple<std::string_view, const char*> account_name(Account account) {
  return {labels::text_of(account / kPhases), kPhaseNames[account % kPhases]};
}

// A snapshot's figures, and at the same instant the bytes of each module and phase.
auto read_balances(int device) {
  std::vector<Balance> balances;
  const Figures figures = ledger_of(device).read(kSnapshotWindow, balances);
  std::vector<std::tuple<std::string_view, const char*, int64_t>> parts;
  for (const Balance& balance : balances) {
    const auto [name, phase] = account_name(balance.account);
    parts.emplace_back(name, phase, balance.bytes);
  }
  return std::tuple(if_trustworthy(device, figures), parts);
}

uint64_t open_scope(Label label) {
  return spans::open_scope(label, label == kGraphCapture ? Phase::kGraph : Phase::kScope);
}

void mark(const Text& text) {
  const std::string shown = text.cut_to(kMaxMarkBytes);
  if (nvtx::is_on) nvtx::mark(shown.c_str());
  if (events::is_on) events::add_mark(shown);
}

// `seed` is random, and is the timeline's id. It waits for the disk, however long that takes.
void start_timeline(uint64_t seed, const std::string& path, const Text& title, int64_t max_bytes,
                    [[maybe_unused]] int gpu_depth) {
#ifdef MEMWATCH_CUDA
  cuda::timing::set_depth(gpu_depth);
#endif
  hooks.levels_changed.set(show_levels);
  timeline::start(path.c_str(), title.cut_to(kMaxTitleBytes).c_str(), max_bytes, seed);
}

void set_timeline_title(uint64_t seed, const Text& title) {
  timeline::set_title(seed, title.cut_to(kMaxTitleBytes).c_str());
}

// Returns whether the timeline has any event.
bool stop_timeline(uint64_t seed) {
#ifdef MEMWATCH_CUDA
  cuda::timing::finish();
#endif
  return timeline::stop(seed);
}

#ifdef MEMWATCH_CUDA
spans::Place replay_begins(uint64_t graph) {
  const spans::Place place = spans::enter(kGraphReplay, Phase::kGraph);
  cuda::timing::replay_begins(graph);
  return place;
}

void replay_ends(spans::Place place) {
  cuda::timing::replay_ends();
  spans::leave(place);
}
#endif

MEMWATCH_EXPORT(follow_autograd, spans::follow_autograd, Gil::kHeld);
MEMWATCH_EXPORT(start_charging, start_charging, Gil::kReleased);
MEMWATCH_EXPORT(start_nvtx, start_nvtx, Gil::kHeld);
MEMWATCH_EXPORT(label, label_of<false>, Gil::kHeld);
MEMWATCH_EXPORT(scope_label, label_of<true>, Gil::kHeld);
MEMWATCH_EXPORT(module_key, module_key, Gil::kHeld);
MEMWATCH_EXPORT(note_closure, note_closure, Gil::kHeld);
MEMWATCH_EXPORT(account_name, account_name, Gil::kHeld);
MEMWATCH_EXPORT(read_balances, read_balances, Gil::kHeld);
MEMWATCH_EXPORT(enter_module, enter_module, Gil::kHeld);
MEMWATCH_EXPORT(enter_region, spans::enter_region, Gil::kHeld);
MEMWATCH_EXPORT(leave, spans::leave, Gil::kHeld);
MEMWATCH_EXPORT(open_scope, open_scope, Gil::kHeld);
MEMWATCH_EXPORT(close_scope, spans::close_scope, Gil::kHeld);
MEMWATCH_EXPORT(mark, mark, Gil::kHeld);
MEMWATCH_EXPORT(start_timeline, start_timeline, Gil::kReleased);
MEMWATCH_EXPORT(set_timeline_title, set_timeline_title, Gil::kReleased);
MEMWATCH_EXPORT(stop_timeline, stop_timeline, Gil::kReleased);
#ifdef MEMWATCH_CUDA
MEMWATCH_EXPORT(capture_has_begun, cuda::timing::capture_has_begun, Gil::kHeld);
MEMWATCH_EXPORT(forget_graph, cuda::timing::forget_graph, Gil::kHeld);
MEMWATCH_EXPORT(replay_begins, replay_begins, Gil::kHeld);
MEMWATCH_EXPORT(replay_ends, replay_ends, Gil::kHeld);
#endif

}  // namespace
}  // namespace memwatch::api
