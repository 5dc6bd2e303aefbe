// What the library exports for spans, charges and timelines. See memwatch/_shim/tracing.py.
#include <algorithm>

#include "api/exporting.h"
#include "api/hooks.h"
#include "base/python.h"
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

namespace memwatch {
namespace {

constexpr int kTakesOneArgument = 0x0008;

// A call through ctypes costs as much as all the rest of a module's span, so the two calls that
// each module makes are Python built-ins.
PythonMethod built_ins[] = {
    {"enter_module",
     [](PythonObject*, PythonObject* key) {  // twice the label, plus one for a wrapper
       const ssize_t number = PyLong_AsSsize_t(key);
       return PyLong_FromSsize_t(spans::enter_module(number / 2, number % 2));
     },
     kTakesOneArgument, nullptr},
    {"leave",
     [](PythonObject*, PythonObject* place) {
       spans::leave(PyLong_AsSsize_t(place));
       return PyLong_FromSsize_t(0);
     },
     kTakesOneArgument, nullptr},
};

}  // namespace

MEMWATCH_EXPORT PythonObject* memwatch_built_in(int index) noexcept {
  return PyCFunction_NewEx(&built_ins[index], nullptr, nullptr);
}

MEMWATCH_EXPORT const char* memwatch_follow_autograd() noexcept {
  return message_of_failure(spans::follow_autograd);
}

MEMWATCH_EXPORT const char* memwatch_set_charging(bool value) noexcept {
  return message_of_failure([&] {
#ifdef MEMWATCH_CUDA
    if (value) cuda::late_start::need_trace();
#endif
    is_charging = value;
  });
}

MEMWATCH_EXPORT const char* memwatch_start_nvtx() noexcept {
  hooks.levels_changed.set(show_levels);
  return message_of_failure(nvtx::start);
}

MEMWATCH_EXPORT Label memwatch_label(const char* text, size_t size, bool is_scope) noexcept {
  Label label = kOthers;
  message_of_failure([&] { label = labels::intern({text, size}, is_scope); });
  return label;
}

// A Python object begins with its count of references.
MEMWATCH_EXPORT void memwatch_note_closure(const uint32_t* code) noexcept {
  current_account.closure = {code, *code};
}

// Fills `text`, which has room for labels::kMaxBytes, and gives the size.
MEMWATCH_EXPORT size_t memwatch_label_text(Label label, char* text) noexcept {
  return labels::text_of(label).copy(text, labels::kMaxBytes);
}

// Gives how many balances there are, and fills in as many as there is room for.
MEMWATCH_EXPORT int64_t memwatch_read_balances(int device, WindowId window, Figures* figures,
                                               int64_t* pairs, int64_t room) noexcept {
  std::vector<Balance> balances;
  message_of_failure(
      [&] { *figures = if_trustworthy(device, ledger_of(device).read(window, balances)); });
  for (int64_t i = 0; i < std::min<int64_t>(room, balances.size()); ++i) {
    pairs[2 * i] = balances[i].account;
    pairs[2 * i + 1] = balances[i].bytes;
  }
  return balances.size();
}

MEMWATCH_EXPORT spans::Place memwatch_enter_region(Label label) noexcept {
  return spans::enter_region(label);
}

MEMWATCH_EXPORT uint64_t memwatch_open_scope(Label label) noexcept {
  return spans::open_scope(label, label == kGraphCapture ? Phase::kGraph : Phase::kScope);
}

MEMWATCH_EXPORT void memwatch_close_scope(uint64_t scope) noexcept { spans::close_scope(scope); }

MEMWATCH_EXPORT void memwatch_mark(const char* text, size_t size) noexcept {
  if (nvtx::is_on) nvtx::mark(text);
  if (events::is_on) events::add_mark({text, size});
}

MEMWATCH_EXPORT const char* memwatch_start_timeline(const char* path, const char* title,
                                                    int64_t max_bytes,
                                                    [[maybe_unused]] int gpu_depth,
                                                    uint64_t seed) noexcept {
#ifdef MEMWATCH_CUDA
  cuda::timing::set_depth(gpu_depth);
#endif
  hooks.levels_changed.set(show_levels);
  return message_of_failure([&] { timeline::start(path, title, max_bytes, seed); });
}

MEMWATCH_EXPORT const char* memwatch_set_timeline_title(uint64_t seed, const char* title) noexcept {
  return message_of_failure([&] { timeline::set_title(seed, title); });
}

MEMWATCH_EXPORT bool memwatch_stop_timeline(uint64_t seed) noexcept {
#ifdef MEMWATCH_CUDA
  cuda::timing::finish();
#endif
  return timeline::stop(seed);
}

#ifdef MEMWATCH_CUDA
MEMWATCH_EXPORT uint64_t memwatch_cuda_capture_has_begun() noexcept {
  return cuda::timing::capture_has_begun();
}

MEMWATCH_EXPORT void memwatch_cuda_forget_graph(uint64_t graph, bool keep_events) noexcept {
  cuda::timing::forget_graph(graph, keep_events);
}

MEMWATCH_EXPORT spans::Place memwatch_cuda_replay_begins(uint64_t graph) noexcept {
  const spans::Place place = spans::enter(kGraphReplay, Phase::kGraph);
  cuda::timing::replay_begins(graph);
  return place;
}

MEMWATCH_EXPORT void memwatch_cuda_replay_ends(spans::Place place) noexcept {
  cuda::timing::replay_ends();
  spans::leave(place);
}
#endif

}  // namespace memwatch
