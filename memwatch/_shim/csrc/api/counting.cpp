// What the library exports for counting and the record.
#include "api/bridge.h"
#include "base/warning.h"
#include "core/events.h"
#include "core/hooks.h"
#include "core/ledger.h"
#include "diagnostics/ooms.h"
#include "record/listener.h"
#include "record/publisher.h"
#include "timeline/nvtx.h"
#include "timeline/timeline.h"

namespace memwatch::api {
namespace {

// The OOM is written out at once, since the process may not live to see another tick.
void on_out_of_memory(int space, size_t requested_bytes, size_t free_bytes) {
  ledger_of(space).count_oom();
  backend_of(space).sample_now();
  events::add_incident(events::Event::kOom, space, requested_bytes);
  if (nvtx::is_on) nvtx::mark("out of memory");
  publisher::publish_now();
  timeline::write_now();
  if (!is_on_host(space)) ooms::note(space, requested_bytes, free_bytes);
}

[[maybe_unused]] const bool is_hooked = [] {
  hooks.out_of_memory.set(on_out_of_memory);
  return true;
}();

void disown_stderr() { has_stderr = false; }

Figures read_window(int space, WindowId window) {
  return if_trustworthy(space, current_ledger_of(space).read(window));
}

Figures read_snapshot(int space) { return read_window(space, kSnapshotWindow); }

// A window tracks peaks of its own. Returns its id, and the figures at its start.
std::tuple<WindowId, Figures> open_window(int space) {
  Figures figures;
  const WindowId window = current_ledger_of(space).open_window(figures);
  return {window, figures};
}

Figures close_window(int space, WindowId window) {
  return if_trustworthy(space, current_ledger_of(space).close_window(window));
}

// With no space, on every space.
void reset_peaks(std::optional<int> space) {
  if (space) return current_ledger_of(*space).restart_window(kSnapshotWindow);
  for_each_backend([](const Backend& backend) { backend.catch_up(); });
  for_each_ledger([](Ledger& ledger) { ledger.restart_window(kSnapshotWindow); });
}

// True only the first time, since the shim's own thread may have warned already.
bool claim_record_warning() { return !publisher::has_warned.exchange(true); }

Outside read_outside(int space) { return backend_of(space).outside(space); }

void start_sampling() {
  for_each_backend([](const Backend& backend) { backend.start_sampling(); });
}

void stop_publishing() {
  for_each_backend([](const Backend& backend) { backend.stop_sampling(); });
  publisher::stop();
}

MEMWATCH_EXPORT(disown_stderr, disown_stderr, Gil::kHeld);
MEMWATCH_EXPORT(read_window, read_window, Gil::kHeld);
MEMWATCH_EXPORT(read_snapshot, read_snapshot, Gil::kHeld);
MEMWATCH_EXPORT(open_window, open_window, Gil::kHeld);
MEMWATCH_EXPORT(close_window, close_window, Gil::kHeld);
MEMWATCH_EXPORT(reset_peaks, reset_peaks, Gil::kHeld);
MEMWATCH_EXPORT(publish_once, publisher::write_once, Gil::kReleased);
MEMWATCH_EXPORT(start_publishing, publisher::start, Gil::kReleased);
MEMWATCH_EXPORT(claim_record_warning, claim_record_warning, Gil::kHeld);
MEMWATCH_EXPORT(read_outside, read_outside, Gil::kReleased);
MEMWATCH_EXPORT(start_sampling, start_sampling, Gil::kHeld);
MEMWATCH_EXPORT(stop_publishing, stop_publishing, Gil::kReleased);
MEMWATCH_EXPORT(listen, listener::join, Gil::kReleased);

}  // namespace
}  // namespace memwatch::api
