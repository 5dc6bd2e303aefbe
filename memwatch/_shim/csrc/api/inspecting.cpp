// What the library exports for memory tests and OOM reports. See memwatch/_shim/inspecting.py.
#include <sstream>

#include "api/exporting.h"
#include "core/ledger.h"
#include "diagnostics/origins.h"

#ifdef MEMWATCH_CUDA
#include "allocator/cuda/counting/counter.h"
#include "allocator/cuda/counting/sampler.h"
#include "allocator/cuda/graph_pools/workspaces.h"
#include "diagnostics/cuda/ooms.h"
#endif

namespace memwatch {
namespace {

std::vector<std::string> lines_of(const char* text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

template <class Action>
void for_each_ledger(Action action) {
  for (int device = kCpu; device < kMaxCudaDevices; ++device) action(ledger_of(device));
}

}  // namespace

MEMWATCH_EXPORT const char* memwatch_set_origin_paths(const char* libraries, const char* exceptions,
                                                      const char* compilers,
                                                      const origins::FrameLayout* frames) noexcept {
  return message_of_failure([&] {
    origins::prepare({lines_of(libraries), lines_of(exceptions), lines_of(compilers)}, *frames);
  });
}

MEMWATCH_EXPORT const char* memwatch_origin_text(uint32_t place) noexcept {
  return origins::text_of(place).c_str();
}

MEMWATCH_EXPORT const char* memwatch_start_watching(bool with_lines) noexcept {
  return message_of_failure([&] {
#ifdef MEMWATCH_CUDA
    cuda::counter::need_addresses();
#endif
    for_each_ledger([](Ledger& ledger) { ledger.set_watch(std::make_unique<Watch>()); });
    if (with_lines) origins::want_lines();
    origins::are_wanted = true;
  });
}

MEMWATCH_EXPORT void memwatch_stop_watching() noexcept {
  origins::are_wanted = origins::lines_are_wanted = false;
  for_each_ledger([](Ledger& ledger) { ledger.set_watch(nullptr); });
}

// Call before reading, so that the workspaces are left out.
MEMWATCH_EXPORT const char* memwatch_settle_watches(bool restart_peaks) noexcept {
  return message_of_failure([&] {
#ifdef MEMWATCH_CUDA
    cuda::workspaces::excuse_all();
#endif
    for_each_ledger([&](Ledger& ledger) {
      ledger.with_watch(
          [&](Watch& watch) { restart_peaks ? watch.restart_peak() : watch.settle(); });
    });
  });
}

// Gives how many blocks there are, and fills in as many as there is room for.
MEMWATCH_EXPORT int64_t memwatch_read_watch(int device, bool at_peak, int64_t* peak_bytes,
                                            Watch::Block* blocks, int64_t room) noexcept {
  std::vector<Watch::Block> found;
  message_of_failure([&] {
    ledger_of(device).with_watch([&](Watch& watch) {
      *peak_bytes = watch.peak_bytes();
      found = watch.blocks(at_peak);
    });
  });
  std::copy_n(found.begin(), std::min<int64_t>(room, found.size()), blocks);
  return found.size();
}

MEMWATCH_EXPORT Account memwatch_account_of_block(int device, const void* block) noexcept {
  return ledger_of(device).account_of_block(block);
}

#ifdef MEMWATCH_CUDA
MEMWATCH_EXPORT void memwatch_set_cuda_oom_reporter(cuda::ooms::Reporter reporter) noexcept {
  if (reporter != nullptr) message_of_failure(cuda::sampler::start);  // for the memory fraction
  cuda::ooms::set_reporter(reporter);
}

MEMWATCH_EXPORT bool memwatch_cuda_oom_is_waiting() noexcept { return cuda::ooms::is_waiting(); }

MEMWATCH_EXPORT bool memwatch_take_cuda_oom(cuda::ooms::Facts* facts,
                                            bool being_reported) noexcept {
  return cuda::ooms::take(*facts, being_reported);
}
#endif

}  // namespace memwatch
