// What the library exports for spans and timelines.
#include "allocator/profiling/charging.h"
#include "api/bridge.h"
#include "api/hooks.h"
#include "core/profile.h"
#include "timeline/autograd_spans.h"
#include "timeline/nvtx.h"
#include "timeline/span.h"
#include "timeline/span_stack.h"
#include "timeline/timeline.h"

namespace memwatch::api {
namespace {

constexpr size_t kMaxTitleBytes = 100;  // as in timeline/perfetto.cpp
constexpr size_t kMaxMarkBytes = 2000;

void start_nvtx() {
  follow_levels(show_levels);
  nvtx::start();
}

template <bool kIsScope>
Label label_of(const Text& text) try {
  return labels::intern(text.cut_to(labels::kMaxBytes), kIsScope);
} catch (const std::exception&) {
  return kOthers;
}

// Begins an optimizer's update, for sites and as a span. `closure` is a code object, or None.
// Returns what leave_optimizer() takes.
std::tuple<sites::TextId, spans::Place> enter_optimizer(const Text& name, PythonObject* closure) {
  if (closure != &_Py_NoneStruct) site_finder::note_closure(reinterpret_cast<uintptr_t>(closure));
  const Label label = spans::are_wanted() ? label_of<false>(name) : kNoModule;
  return {charging::set_optimizer(site_finder::intern(name.utf8)),
          spans::enter(label, Phase::kOptimizer)};
}

void leave_optimizer(sites::TextId outer, spans::Place place) {
  spans::leave(place);
  charging::set_optimizer(outer);
  site_finder::optimizer_has_returned();
}

uint64_t last_scope = 0;  // the GIL guards it

// These two return what close_scope() takes.
uint64_t open_scope(const Text& name) {
  const uint64_t id = ++last_scope;
  if (profile::shows_modules) site_finder::open_scope(id, name.cut_to(labels::kMaxBytes));
  if (spans::are_wanted()) spans::open_scope(id, label_of<true>(name), Phase::kScope);
  return id;
}

uint64_t open_capture_span() {
  spans::open_scope(++last_scope, kGraphCapture, Phase::kGraph);
  return last_scope;
}

void close_scope(uint64_t id) {
  spans::close_scope(id);
  site_finder::close_scope(id);
}

void mark(const Text& text) {
  const std::string shown = text.cut_to(kMaxMarkBytes);
  if (nvtx::is_on) nvtx::mark(shown.c_str());
  if (events::is_on) events::add_mark(shown);
}

// `seed` is random, and is the timeline's id. It waits for the disk, however long that takes.
void start_timeline(uint64_t seed, const std::string& path, const Text& title, int64_t max_bytes,
                    int gpu_depth) {
  device_clock.load()->set_depth(gpu_depth);
  follow_levels(show_levels);
  timeline::start(path.c_str(), title.cut_to(kMaxTitleBytes).c_str(), max_bytes, seed);
}

void set_timeline_title(uint64_t seed, const Text& title) {
  timeline::set_title(seed, title.cut_to(kMaxTitleBytes).c_str());
}

// Returns whether the timeline has any event.
bool stop_timeline(uint64_t seed) {
  device_clock.load()->finish();
  return timeline::stop(seed);
}

MEMWATCH_EXPORT(follow_autograd, spans::follow_autograd, Gil::kHeld);
MEMWATCH_EXPORT(start_nvtx, start_nvtx, Gil::kHeld);
MEMWATCH_EXPORT(label, label_of<false>, Gil::kHeld);
MEMWATCH_EXPORT(enter_optimizer, enter_optimizer, Gil::kHeld);
MEMWATCH_EXPORT(leave_optimizer, leave_optimizer, Gil::kHeld);
MEMWATCH_EXPORT(enter_module, spans::enter_module, Gil::kHeld);
MEMWATCH_EXPORT(enter_region, spans::enter_region, Gil::kHeld);
MEMWATCH_EXPORT(leave, spans::leave, Gil::kHeld);
MEMWATCH_EXPORT(open_scope, open_scope, Gil::kHeld);
MEMWATCH_EXPORT(open_capture_span, open_capture_span, Gil::kHeld);
MEMWATCH_EXPORT(close_scope, close_scope, Gil::kHeld);
MEMWATCH_EXPORT(mark, mark, Gil::kHeld);
MEMWATCH_EXPORT(start_timeline, start_timeline, Gil::kReleased);
MEMWATCH_EXPORT(set_timeline_title, set_timeline_title, Gil::kReleased);
MEMWATCH_EXPORT(stop_timeline, stop_timeline, Gil::kReleased);

}  // namespace
}  // namespace memwatch::api
