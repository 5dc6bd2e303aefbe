// What the library exports for counting and the record. See memwatch/_shim/library.py.
#include "allocator/cpu.h"
#include "api/exporting.h"
#include "api/hooks.h"
#include "base/warning.h"
#include "core/ledger.h"
#include "record/listener.h"
#include "record/publisher.h"

#ifdef MEMWATCH_CUDA
#include "allocator/cuda/counting/pool_calls.h"
#include "allocator/cuda/counting/sampler.h"
#include "allocator/cuda/graph_pools/pools.h"
#include "api/cuda/install.h"
#include "diagnostics/cuda/ooms.h"
#endif

namespace memwatch {
namespace {

void on_out_of_memory(int device, size_t requested_bytes, [[maybe_unused]] size_t free_bytes) {
  ledger_of(device).count_oom();
#ifdef MEMWATCH_CUDA
  if (device != kCpu) cuda::pools::reconcile(), cuda::sampler::sample_now();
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

}  // namespace

MEMWATCH_EXPORT void memwatch_disown_stderr() noexcept { has_stderr = false; }

MEMWATCH_EXPORT const char* memwatch_count_cpu() noexcept {
  return message_of_failure(cpu::start_counting);
}

#ifdef MEMWATCH_CUDA
MEMWATCH_EXPORT const char* memwatch_count_cuda() noexcept {
  return message_of_failure(cuda::install);
}

// `no_caching` is negative if it is not set.
MEMWATCH_EXPORT const char* memwatch_manage_cuda(int no_caching, bool release_pools,
                                                 bool inductor_may_hold_blocks) noexcept {
  return message_of_failure([&] {
    cuda::manage(no_caching < 0 ? std::nullopt : std::optional(no_caching > 0), release_pools,
                 inductor_may_hold_blocks);
  });
}

MEMWATCH_EXPORT void memwatch_cuda_capture_is_ending(uintptr_t graph) noexcept {
  cuda::pool_calls::capture_is_ending(graph);
}

// The last argument lets it be the callback of a weak reference.
MEMWATCH_EXPORT void memwatch_cuda_graph_is_going(uintptr_t graph, void*) noexcept {
  cuda::pool_calls::graph_is_going(graph);
}

MEMWATCH_EXPORT void memwatch_cuda_capture_has_failed() noexcept {
  message_of_failure(cuda::pool_calls::capture_has_failed);
}

MEMWATCH_EXPORT void memwatch_stop_releasing_cuda_pools() noexcept {
  cuda::pools::flags.releasing = false;
}
#endif

MEMWATCH_EXPORT void memwatch_read(int device, WindowId window, Figures* figures) noexcept {
  *figures = if_trustworthy(device, ledger_of(device).read(window));
}

MEMWATCH_EXPORT void memwatch_read_snapshot(int device, Figures* figures) noexcept {
  memwatch_read(device, kSnapshotWindow, figures);
}

MEMWATCH_EXPORT const char* memwatch_open_window(int device, WindowId* window,
                                                 Figures* figures) noexcept {
  return message_of_failure([&] { *window = ledger_of(device).open_window(*figures); });
}

MEMWATCH_EXPORT void memwatch_close_window(int device, WindowId window, Figures* figures) noexcept {
  *figures = if_trustworthy(device, ledger_of(device).close_window(window));
}

MEMWATCH_EXPORT void memwatch_reset_peaks(int first_device, int last_device) noexcept {
  for (int device = first_device; device <= last_device; ++device) {
    ledger_of(device).restart_window(kSnapshotWindow);
  }
}

#ifdef MEMWATCH_CUDA
MEMWATCH_EXPORT const char* memwatch_start_sampling_cuda() noexcept {
  return message_of_failure(cuda::sampler::start);
}
#endif

MEMWATCH_EXPORT const char* memwatch_publish_once(int descriptor, int64_t offset,
                                                  const int* devices, int count, const char* cgroup,
                                                  const char* profile, const char* temporary,
                                                  int mode) noexcept {
  return message_of_failure([&] {
    publisher::write_once(descriptor, offset, {devices, devices + count}, cgroup,
                          {profile, temporary, mode});
  });
}

MEMWATCH_EXPORT const char* memwatch_start_publishing(int descriptor, int64_t offset,
                                                      const int* devices, int count) noexcept {
  return message_of_failure(
      [&] { publisher::start(descriptor, offset, {devices, devices + count}); });
}

MEMWATCH_EXPORT bool memwatch_take_the_records_warning() noexcept {
  return !publisher::has_warned.exchange(true);
}

MEMWATCH_EXPORT void memwatch_stop_publishing() noexcept {
#ifdef MEMWATCH_CUDA
  cuda::sampler::stop();
#endif
  publisher::stop();
}

MEMWATCH_EXPORT const char* memwatch_listen(const char* name, const char* const* command,
                                            const char* const* environment,
                                            bool has_record) noexcept {
  return message_of_failure([&] { listener::join(name, command, environment, has_record); });
}

}  // namespace memwatch
