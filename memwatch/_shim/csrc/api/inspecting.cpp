// What the library exports for memory tests and OOM reports.
#include "api/bridge.h"
#include "base/fields.h"
#include "core/host_spaces.h"
#include "core/ledger.h"
#include "diagnostics/ages.h"
#include "diagnostics/ooms.h"
#include "diagnostics/peak_tracker.h"
#include "record/profile_json.h"

namespace memwatch::api {
namespace {

void start_tracking() {
  for_each_backend([](const Backend& backend) { backend.identify_blocks(); });
  for (int space = host_spaces::kTensors; space < kMaxDevices; ++space) {
    ledger_of(space).set_observer(std::make_unique<PeakTracker>());
  }
  is_observed = true;
}

void stop_tracking() {
  is_observed = false;
  for_each_ledger([](Ledger& ledger) { ledger.set_observer(nullptr); });
}

// Takes libraries' workspaces out of the test's figures first. Call settle_trackers() before
// reading.
template <auto kAction>
void update_trackers() {
  for_each_backend([](const Backend& backend) { backend.note_workspaces(); });
  for_each_ledger([](Ledger& ledger) {
    PeakTracker::with(ledger, [](auto& tracker, auto&) { (tracker.*kAction)(); });
  });
}

int64_t tracked_peak(int device) {
  int64_t bytes = 0;
  PeakTracker::with(ledger_of(device), [&](auto& tracker, auto&) { bytes = tracker.peak_bytes(); });
  return bytes;
}

template <bool kAtPeak>
std::vector<PeakTracker::Row> tracked_blocks(int device) {
  std::vector<PeakTracker::Row> rows;
  PeakTracker::with(ledger_of(device),
                    [&](auto& tracker, auto& table) { rows = tracker.rows(table, kAtPeak); });
  return rows;
}

std::vector<ages::Row> read_ages(int device) { return ages::read(ledger_of(device)); }

Callback oom_reporter;

// The reporter is called on a new thread, while the thread that ran out of memory waits.
void set_oom_reporter(PythonObject* reporter) {
  if (!oom_reporter.set(reporter)) return ooms::set_reporter(nullptr);
  ooms::set_reporter([] { oom_reporter.call(); });
}

// An OOM's facts, with its figures and floors in Python's form and without the unknown ones.
struct OomFacts : ooms::Facts {
  std::map<std::string, int64_t> figures{};
  std::vector<std::vector<int64_t>> floors{};
  Bytes profile{};                     // with the views "now", "allocated" and "grown"
  std::vector<std::string> symbols{};  // of the C++ calls that asked, the innermost first

  MEMWATCH_FIELDS(device, requested_bytes, free_bytes, unix_ns, thread, is_in_backward,
                  is_likely_retried, tensor_bytes, site, stream, is_recorded,
                  has_expandable_segments, kept_bytes, step_ends, figures, floors, profile, symbols)
};

template <class Statistics>
void add_known(const Statistics& statistics, std::map<std::string, int64_t>& known) {
  const auto values = statistics.values();
  for (size_t index = 0; index < values.size(); ++index) {
    if (values[index] != kUnknown) known[Statistics::kNames[index]] = values[index];
  }
}

OomFacts facts_of(const ooms::Oom& oom) {
  const int device = oom.facts.device;
  if (ledger_of(device).is_used()) backend_of(device).note_workspaces();
  OomFacts facts{oom.facts};
  facts.symbols = oom.stack.symbols();
  add_known(oom.facts.figures, facts.figures);
  add_known(oom.facts.details, facts.figures);
  for (const auto& scale : oom.facts.floors) {
    auto& known = facts.floors.emplace_back();
    std::remove_copy(scale.begin(), scale.end(), std::back_inserter(known), kUnknown);
  }
  facts.profile.data = profile_json::encode({{device, "now", oom.now},
                                             {device, "allocated", oom.allocated},
                                             {device, "grown", oom.highs}},
                                            SIZE_MAX);
  return facts;
}

// These three give nothing if they fail, since a report must never add to a job's trouble.
template <bool kBeingReported>
std::optional<OomFacts> take_oom() try {
  if (const auto oom = ooms::take(kBeingReported)) return facts_of(*oom);
  return std::nullopt;
} catch (const std::exception&) {
  return std::nullopt;
}

// An OOM's facts for the space as it is now: after another library's OOM, or for a search.
std::optional<OomFacts> read_facts_now(int device) try {
  return facts_of(ooms::read(device));
} catch (const std::exception&) {
  return std::nullopt;
}

std::vector<Gap> read_gaps(int device) try {
  return backend_of(device).gaps(device);
} catch (const std::exception&) {
  return {};
}

MEMWATCH_EXPORT(start_tracking, start_tracking, Gil::kReleased);
MEMWATCH_EXPORT(stop_tracking, stop_tracking, Gil::kHeld);
MEMWATCH_EXPORT(settle_trackers, update_trackers<&PeakTracker::settle>, Gil::kHeld);
MEMWATCH_EXPORT(restart_tracked_peaks, update_trackers<&PeakTracker::restart_peak>, Gil::kHeld);
MEMWATCH_EXPORT(tracked_peak, tracked_peak, Gil::kHeld);
MEMWATCH_EXPORT(tracked_blocks, tracked_blocks<false>, Gil::kHeld);
MEMWATCH_EXPORT(tracked_blocks_at_peak, tracked_blocks<true>, Gil::kHeld);
MEMWATCH_EXPORT(read_ages, read_ages, Gil::kReleased);
MEMWATCH_EXPORT(set_oom_reporter, set_oom_reporter, Gil::kHeld);
MEMWATCH_EXPORT(oom_is_waiting, ooms::is_waiting, Gil::kHeld);
MEMWATCH_EXPORT(take_reported_oom, take_oom<true>, Gil::kHeld);
MEMWATCH_EXPORT(take_unreported_oom, take_oom<false>, Gil::kHeld);
MEMWATCH_EXPORT(read_facts_now, read_facts_now, Gil::kHeld);
MEMWATCH_EXPORT(read_gaps, read_gaps, Gil::kReleased);

}  // namespace
}  // namespace memwatch::api
