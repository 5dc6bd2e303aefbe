#include "allocator/cuda/counting/deleter.h"

#include "allocator/cuda/counting/counter.h"
#include "allocator/cuda/graph_pools/pools.h"
#include "allocator/cuda/graph_pools/retention.h"
#include "allocator/cuda/graph_pools/workspaces.h"
#include "allocator/cuda/uncached/direct.h"
#include "base/fork.h"

namespace memwatch::cuda::deleter {
namespace {

const ForkHandler fork_handler([] {
  if (native != nullptr && native->initialized()) frees_need_a_call = is_forked_child = true;
});

void free_natively(void* address, DeviceIndex device, Subject subject) try {
  const Call call(Call::kFree, device, subject);
  mode::native_deleter(address);
} catch (const c10::Error&) {
  if (!mode::was_uncached()) throw;
  C10_CUDA_CHECK(cudaFree(address));  // a raw block from torch's own uncached path
}

void free_now(void* address, const std::optional<retention::Launch>& launch) {
  if (direct::free(address)) return;
  for (DeviceIndex device = 0; device < counter::devices.count; ++device) {
    Ledger& ledger = ledger_of(device);
    const auto block = ledger.lists_any() ? ledger.unlist(address) : std::nullopt;
    if (!block) continue;
    if (block->pool == kNoPool) return free_natively(address, device, Subject::kListed);
    if (!retention::park({device, block->pool}, address, *block, launch)) {
      free_natively(address, device, subject_of(block));
    }
    return pools::block_was_freed(device, *block);
  }
  free_natively(address, counter::devices.home, Subject::kUnlisted);
}

[[gnu::noinline]] void free_with_care(void* address) {
  if (address == nullptr || is_forked_child) return;
  workspaces::take_over(address) ? free_unused_workspaces() : free_now(address, std::nullopt);
  give_back_what_is_due();
}

}  // namespace

// The usual free is a tail call. See docs/architecture.md.
[[gnu::hot]] void free_block(void* address) {
  const bool is_usual = address != nullptr && !frees_need_a_call.load(std::memory_order_relaxed);
  is_usual ? mode::native_deleter(address) : free_with_care(address);
}

[[gnu::noinline]] void free_unused_workspaces() {
  for (const auto& [address, launch] : workspaces::take_unused()) free_now(address, launch);
}

void give_back_what_is_due() noexcept {
  if (!pools::flags.release_is_due && !direct::has_deferred_frees()) return;
  if (Call::innermost() != nullptr) return;
  direct::finish_deferred_frees();
  pools::release_due();
}

}  // namespace memwatch::cuda::deleter
