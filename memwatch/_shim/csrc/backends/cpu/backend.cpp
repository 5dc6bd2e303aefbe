// Counts what torch's CPU allocator hands out.
//
// A job on a GPU makes a tiny CPU tensor for each Python number in its arithmetic. So unless the
// CPU is watched, only large blocks are counted, in a space of their own, for the account of host
// memory.
#include <c10/core/CPUAllocator.h>

#include <stdexcept>

#include "allocator/profiling/charging.h"
#include "api/bridge.h"
#include "core/hooks.h"
#include "core/host_spaces.h"
#include "core/ledger.h"
#include "diagnostics/peak_tracker.h"
#include "torch/vtable.h"

namespace memwatch::cpu {
namespace {

using host_spaces::kLargeTensors;
using host_spaces::smallest_counted_tensor_bytes;

constexpr int kCpu = host_spaces::kTensors;
constexpr Backend kBackendOfLarge("cpu", kLargeTensors, /*device_type=*/-1);
constexpr Backend kBackend("cpu", kCpu, static_cast<int>(c10::kCPU));

using AllocateFn = c10::DataPtr (*)(c10::Allocator*, size_t);
AllocateFn torch_allocate = nullptr;
c10::DeleterFnPtr torch_free = nullptr;

// The size comes from the ledger's table, because mkldnn needs a block's context to be its address,
// which rules out a header. Older blocks come here too, through raw_deleter(), and are not in it.
void counted_free(void* block) {
  for (const int space : {kCpu, int{kLargeTensors}}) {
    if (ledger_of(space).is_used()) ledger_of(space).free_direct(block, /*stays_reserved=*/false);
  }
  torch_free(block);
}

[[gnu::noinline]] void settle_tracker() {
  PeakTracker::with(ledger_of(kCpu), [](auto& tracker, auto&) { tracker.settle(); });
}

c10::DataPtr counted_allocate(c10::Allocator* allocator, size_t bytes) try {
  const size_t smallest = smallest_counted_tensor_bytes.load(std::memory_order_relaxed);
  if (bytes < smallest) return torch_allocate(allocator, bytes);
  if (is_observed) settle_tracker();
  const site_finder::Request request{static_cast<int64_t>(bytes), __builtin_return_address(0)};
  const Charge charge = charging::for_new_block(request, /*granule=*/1);
  c10::DataPtr block = torch_allocate(allocator, bytes);
  if (block.compare_exchange_deleter(torch_free, counted_free) && block) {
    ledger_of(smallest == 0 ? kCpu : kLargeTensors).allocate_direct(block.get(), bytes, charge);
  }
  return block;
} catch (const c10::Error&) {
  if (smallest_counted_tensor_bytes == 0) hooks.out_of_memory(kCpu, bytes, 0);
  throw;
}

c10::DeleterFnPtr counted_raw_deleter(const c10::Allocator*) { return counted_free; }

// Safe to repeat. Throws, with a message for the user, if it cannot count.
//
// The default allocator is wrapped where it stands, by giving it a copy of its virtual table with
// two entries changed. SetCPUAllocator would miss every storage made from Python, deepcopy's among
// them, because those name the default allocator itself.
template <int64_t kSmallestBytes>
void start_counting() {
  c10::Allocator* const allocator = c10::GetDefaultCPUAllocator();
  if (c10::GetCPUAllocator() != allocator) {
    throw std::runtime_error(
        "Another library has replaced torch's CPU allocator. Remove it to count CPU memory.");
  }
  add_backend(kSmallestBytes == 0 ? kBackend : kBackendOfLarge);
  smallest_counted_tensor_bytes = std::min<int64_t>(smallest_counted_tensor_bytes, kSmallestBytes);
  if (torch_allocate != nullptr) return;
  vtable::Copy<c10::Allocator> table(*allocator);
  torch_free = allocator->raw_deleter();
  torch_allocate = table.replace(&c10::Allocator::allocate, counted_allocate);
  table.replace(&c10::Allocator::raw_deleter, counted_raw_deleter);
  table.install();
}

MEMWATCH_EXPORT(count_cpu, start_counting<0>, api::Gil::kHeld);
MEMWATCH_EXPORT(count_large_host_tensors, start_counting<kSamplingBytes>, api::Gil::kHeld);

}  // namespace
}  // namespace memwatch::cpu
