// What the library exports for memory tests and OOM reports. See memwatch/_shim/inspecting.py.
#include "api/exporting.h"
#include "core/hooks.h"
#include "core/ledger.h"
#include "diagnostics/ages.h"
#include "diagnostics/peak_tracker.h"
#include "record/profile_json.h"

#ifdef MEMWATCH_CUDA
#include "allocator/cuda/call.h"
#include "allocator/cuda/counting/late_start.h"
#include "allocator/cuda/counting/sampler.h"
#include "api/cuda/shim.h"
#include "diagnostics/cuda/gaps.h"
#include "diagnostics/cuda/ooms.h"
#endif

namespace memwatch {
namespace {

void settle_cpu_tracker() {
  PeakTracker::with(ledger_of(kCpu), [](auto& tracker, auto&) { tracker.settle(); });
}

}  // namespace

MEMWATCH_EXPORT const char* memwatch_start_tracking() noexcept {
  return message_of_failure([&] {
#ifdef MEMWATCH_CUDA
    cuda::frees_are_checked = true;
    cuda::late_start::need_trace();
#endif
    for_each_ledger([](Ledger& ledger) { ledger.set_observer(std::make_unique<PeakTracker>()); });
    hooks.before_cpu_allocation.set(settle_cpu_tracker);
    is_observed = true;
  });
}

MEMWATCH_EXPORT void memwatch_stop_tracking() noexcept {
  is_observed = false;
  hooks.before_cpu_allocation.set(nullptr);
  for_each_ledger([](Ledger& ledger) { ledger.set_observer(nullptr); });
}

// Call before reading, so that the workspaces are left out.
MEMWATCH_EXPORT const char* memwatch_settle_trackers(bool restart_peaks) noexcept {
  return message_of_failure([&] {
#ifdef MEMWATCH_CUDA
    cuda::note_workspaces();
#endif
    for_each_ledger([&](Ledger& ledger) {
      PeakTracker::with(ledger, [&](auto& tracker, auto&) {
        restart_peaks ? tracker.restart_peak() : tracker.settle();
      });
    });
  });
}

// With no room, it gives only the peak.
MEMWATCH_EXPORT int64_t memwatch_read_tracker(int device, bool at_peak, int64_t* peak_bytes,
                                              PeakTracker::Row* rows, int64_t room) noexcept {
  return copy_rows(rows, room, [&] {
    std::vector<PeakTracker::Row> found;
    PeakTracker::with(ledger_of(device), [&](auto& tracker, auto& table) {
      *peak_bytes = tracker.peak_bytes();
      if (room > 0) found = tracker.rows(table, at_peak);
    });
    return found;
  });
}

MEMWATCH_EXPORT int64_t memwatch_read_ages(int device, int64_t last_step_end, ages::Row* rows,
                                           int64_t room) noexcept {
  return copy_rows(rows, room, [&] { return ages::read(ledger_of(device), last_step_end); });
}

MEMWATCH_EXPORT Account memwatch_account_of_block(int device, const void* address) noexcept {
  return ledger_of(device).block_at(address).charge.account;
}

#ifdef MEMWATCH_CUDA
MEMWATCH_EXPORT void memwatch_set_cuda_oom_reporter(cuda::ooms::Reporter reporter) noexcept {
  if (reporter != nullptr) message_of_failure(cuda::sampler::start);  // for the memory fraction
  cuda::ooms::set_reporter(reporter);
}

MEMWATCH_EXPORT bool memwatch_cuda_oom_is_waiting() noexcept { return cuda::ooms::is_waiting(); }

// Gives the profile of that moment, or nothing if there is no such OOM. With a `device`, it is one
// that another library has just had there.
MEMWATCH_EXPORT const char* memwatch_take_cuda_oom(cuda::ooms::Facts* facts, bool being_reported,
                                                   int device) noexcept {
  return lasting_text([&] {
    const auto oom = device >= 0 ? cuda::ooms::read(device) : cuda::ooms::take(being_reported);
    if (!oom) return std::string();
    if (ledger_of(oom->facts.device).is_used()) cuda::note_workspaces();
    *facts = oom->facts;
    const int number = facts->device;
    return profile_json::encode({{number, "now", oom->now}, {number, "allocated", oom->allocated}},
                                SIZE_MAX);
  });
}

MEMWATCH_EXPORT int64_t memwatch_read_cuda_gaps(int device, cuda::gaps::Row* rows,
                                                int64_t room) noexcept {
  return copy_rows(rows, room, [&] { return cuda::gaps::read(device); });
}
#endif

}  // namespace memwatch
