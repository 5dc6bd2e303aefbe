// Counts what torch's CPU allocator hands out.
#include <c10/core/CPUAllocator.h>

#include <stdexcept>
#include <vector>

#include "allocator/profiling/charging.h"
#include "api/bridge.h"
#include "core/hooks.h"
#include "core/ledger.h"
#include "diagnostics/peak_tracker.h"
#include "torch/vtable.h"

namespace memwatch::cpu {
namespace {

constexpr int kCpu = -1;  // as in memwatch/_backends/cpu.py
constexpr Backend kBackend("cpu", kCpu, static_cast<int>(c10::kCPU));

using AllocateFn = c10::DataPtr (*)(c10::Allocator*, size_t);
AllocateFn torch_allocate = nullptr;
c10::DeleterFnPtr torch_free = nullptr;

// The size comes from the ledger's table, because mkldnn needs a block's context to be its address,
// which rules out a header. Older blocks come here too, through raw_deleter(), and are not in it.
void counted_free(void* block) {
  ledger_of(kCpu).free_direct(block, /*stays_reserved=*/false);
  torch_free(block);
}

[[gnu::noinline]] void settle_tracker() {
  PeakTracker::with(ledger_of(kCpu), [](auto& tracker, auto&) { tracker.settle(); });
}

c10::DataPtr counted_allocate(c10::Allocator* allocator, size_t bytes) try {
  if (is_observed.load(std::memory_order_relaxed)) settle_tracker();
  Charge charge;
  if (bool is_new_site; charging::is_needed()) {
    const site_finder::Request request{static_cast<int64_t>(bytes), __builtin_return_address(0)};
    charge = charging::for_new_block(request, /*granule=*/1, is_new_site);
  }
  c10::DataPtr block = torch_allocate(allocator, bytes);
  if (block.compare_exchange_deleter(torch_free, counted_free) && block) {
    ledger_of(kCpu).allocate_direct(block.get(), bytes, charge);
  }
  return block;
} catch (const c10::Error&) {
  hooks.out_of_memory(kCpu, bytes, 0);
  throw;
}

c10::DeleterFnPtr counted_raw_deleter(const c10::Allocator*) { return counted_free; }

// Safe to repeat. Throws, with a message for the user, if it cannot count.
//
// The default allocator is wrapped where it stands, by giving it a copy of its virtual table with
// two entries changed. SetCPUAllocator would miss every storage made from Python, deepcopy's among
// them, because those name the default allocator itself.
void start_counting() {
  c10::Allocator* const allocator = c10::GetDefaultCPUAllocator();
  if (c10::GetCPUAllocator() != allocator) {
    throw std::runtime_error(
        "Another library has replaced torch's CPU allocator. Remove it to count CPU memory.");
  }
  if (torch_allocate != nullptr) return;
  add_backend(kBackend);

  void* const* const original = vtable::of(*allocator);
  auto& copy = *new std::vector<void*>(original - vtable::kPrefixSlots,
                                       original + vtable::slot_count<c10::Allocator>());
  void** const table = &copy[vtable::kPrefixSlots];
  void*& allocate = table[vtable::slot_of(&c10::Allocator::allocate)];
  torch_allocate = reinterpret_cast<AllocateFn>(allocate);
  torch_free = allocator->raw_deleter();
  allocate = reinterpret_cast<void*>(counted_allocate);
  table[vtable::slot_of(&c10::Allocator::raw_deleter)] =
      reinterpret_cast<void*>(counted_raw_deleter);
  __atomic_store_n(reinterpret_cast<void***>(allocator), table, __ATOMIC_RELEASE);
}

MEMWATCH_EXPORT(count_cpu, start_counting, api::Gil::kHeld);

}  // namespace
}  // namespace memwatch::cpu
