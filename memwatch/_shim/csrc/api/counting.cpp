// What the library exports for counting and the record.
#include "api/bridge.h"
#include "api/hooks.h"
#include "api/readings.h"
#include "backends/cpu/cpu.h"
#include "base/warning.h"
#include "core/ledger.h"
#include "record/listener.h"
#include "record/publisher.h"

#ifdef MEMWATCH_CUDA
#include "backends/cuda/allocator/counting/pool_calls.h"
#include "backends/cuda/allocator/counting/sampler.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/install.h"
#include "diagnostics/ooms.h"
#endif

namespace memwatch::api {
namespace {

void on_out_of_memory(int device, size_t requested_bytes, [[maybe_unused]] size_t free_bytes) {
  ledger_of(device).count_oom();
#ifdef MEMWATCH_CUDA
  if (device != kCpu) {
    cuda::pools::reconcile();
    cuda::sampler::sample_now();
  }
#endif
  publish_oom(device, requested_bytes);
#ifdef MEMWATCH_CUDA
  if (device != kCpu) cuda::ooms::note(device, requested_bytes, free_bytes);
#endif
}

[[maybe_unused]] const bool is_hooked = [] {
  hooks.out_of_memory.set(on_out_of_memory);
  hooks.pool_released.set(show_pool_release);
  return true;
}();

void disown_stderr() { has_stderr = false; }

Figures read_window(int device, WindowId window) {
  return if_trustworthy(device, ledger_of(device).read(window));
}

Figures read_snapshot(int device) { return read_window(device, kSnapshotWindow); }

// A window tracks peaks of its own. Returns its id, and the figures at its start.
std::tuple<WindowId, Figures> open_window(int device) {
  Figures figures;
  const WindowId window = ledger_of(device).open_window(figures);
  return {window, figures};
}

Figures close_window(int device, WindowId window) {
  return if_trustworthy(device, ledger_of(device).close_window(window));
}

// With no device, on every device.
void reset_peaks(std::optional<int> device) {
  if (device) return ledger_of(*device).restart_window(kSnapshotWindow);
  for_each_ledger([](Ledger& ledger) { ledger.restart_window(kSnapshotWindow); });
}

// `devices` are in rising order. The last three arguments are a ProfileFile::Place.
void publish_once(int descriptor, int64_t offset, const std::vector<int>& devices,
                  const std::string& cgroup, const std::string& profile,
                  const std::string& temporary, int mode) {
  publisher::write_once(descriptor, offset, devices, cgroup.c_str(), {profile, temporary, mode});
}

// True only the first time, since the shim's own thread may have warned already.
bool claim_record_warning() { return !publisher::has_warned.exchange(true); }

void stop_publishing() {
#ifdef MEMWATCH_CUDA
  cuda::sampler::stop();
#endif
  publisher::stop();
}

#ifdef MEMWATCH_CUDA
void capture_has_failed() try {
  cuda::pool_calls::capture_has_failed();
} catch (const std::exception&) {
  // The job must get torch's own error.
}

void stop_releasing_pools() { cuda::pools::flags.releasing = false; }
#endif

MEMWATCH_EXPORT(disown_stderr, disown_stderr, Gil::kHeld);
MEMWATCH_EXPORT(count_cpu, cpu::start_counting, Gil::kHeld);
MEMWATCH_EXPORT(read_window, read_window, Gil::kHeld);
MEMWATCH_EXPORT(read_snapshot, read_snapshot, Gil::kHeld);
MEMWATCH_EXPORT(open_window, open_window, Gil::kHeld);
MEMWATCH_EXPORT(close_window, close_window, Gil::kHeld);
MEMWATCH_EXPORT(reset_peaks, reset_peaks, Gil::kHeld);
MEMWATCH_EXPORT(publish_once, publish_once, Gil::kReleased);
MEMWATCH_EXPORT(start_publishing, publisher::start, Gil::kReleased);
MEMWATCH_EXPORT(claim_record_warning, claim_record_warning, Gil::kHeld);
MEMWATCH_EXPORT(stop_publishing, stop_publishing, Gil::kReleased);
MEMWATCH_EXPORT(listen, listener::join, Gil::kReleased);
#ifdef MEMWATCH_CUDA
MEMWATCH_EXPORT(count_cuda, cuda::install, Gil::kHeld);
MEMWATCH_EXPORT(manage_cuda, cuda::manage, Gil::kHeld);
MEMWATCH_EXPORT(start_sampling_cuda, cuda::sampler::start, Gil::kHeld);
MEMWATCH_EXPORT(stop_releasing_pools, stop_releasing_pools, Gil::kHeld);
// A graph is named by its id().
MEMWATCH_EXPORT(capture_is_ending, cuda::pool_calls::capture_is_ending, Gil::kReleased);
MEMWATCH_EXPORT(capture_has_failed, capture_has_failed, Gil::kReleased);
MEMWATCH_EXPORT(graph_is_going, cuda::pool_calls::graph_is_going, Gil::kHeld);
#endif

}  // namespace
}  // namespace memwatch::api
