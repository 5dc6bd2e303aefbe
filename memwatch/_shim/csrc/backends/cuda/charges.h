// Finds what a new CUDA block is charged to, and tells cuBLAS's workspaces from the job's tensors.
#pragma once

#include <c10/cuda/CUDAFunctions.h>

#include "allocator/profiling/charging.h"
#include "allocator/profiling/kinds.h"
#include "backends/cuda/allocator/captures.h"
#include "backends/cuda/allocator/graph_pools/workspaces.h"
#include "backends/cuda/outside/meter.h"
#include "core/ledger.h"
#include "diagnostics/peak_tracker.h"

namespace memwatch::cuda {

// Marks the blocks in torch's tables of workspaces. Returns false if a table is locked.
[[gnu::noinline]] inline bool note_workspaces() {
  return workspaces::for_each([](const c10::DataPtr& block) {
    Ledger& ledger = ledger_of(block.device().index());
    kinds::set_for_site_of(ledger, block.get(), sites::Kind::kWorkspace);
    PeakTracker::with(ledger,
                      [&](auto& tracker, auto& table) { tracker.ignore(table, block.get()); });
  });
}

[[gnu::cold, gnu::noinline]] inline void settle_tracker() {
  if (!note_workspaces()) return;
  PeakTracker::with(ledger_of(c10::cuda::current_device()), [](auto& own, auto&) { own.settle(); });
}

inline void after_new_site() noexcept try {
  note_workspaces();  // a workspace is known as such only after it has been allocated
  outside::measure_context();
} catch (const std::bad_alloc&) {
  // The job must not fail for the sake of a kind.
}

inline constexpr site_finder::Callbacks kCallbacks{
    workspaces::are_allocated_by,
    [] { return captures::any_is_open && captures::is_capturing_here(); }, after_new_site};

[[gnu::always_inline]] inline Charge charge_for(size_t size, const void* caller, int64_t granule) {
  if (RareFlag::any() && is_observed) settle_tracker();
  return charging::for_new_block({static_cast<int64_t>(size), caller, &kCallbacks}, granule);
}

}  // namespace memwatch::cuda
