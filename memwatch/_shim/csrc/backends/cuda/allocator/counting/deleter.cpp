#include "backends/cuda/allocator/counting/deleter.h"

#include "backends/cuda/allocator/counting/counter.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/allocator/graph_pools/retention.h"
#include "backends/cuda/allocator/graph_pools/workspaces.h"
#include "backends/cuda/allocator/uncached/direct.h"
#include "base/fork.h"

namespace memwatch::cuda::deleter {
namespace {

const ForkHandler fork_handler([] {
  if (native != nullptr && native->initialized()) is_forked_child = true;
});

void free_natively(void* address, DeviceIndex device, const std::optional<Block>& block) try {
  Call call(Call::kFree, device);
  call.address = address;
  if (block) {
    call.subject = subject_of(block);
    call.charge = block->charge;
  }
  mode::native_deleter(address);
} catch (const c10::Error&) {
  if (!mode::was_uncached()) throw;
  C10_CUDA_CHECK(cudaFree(address));  // a raw block from torch's own uncached path
}

[[gnu::noinline]] DeviceIndex device_that_lists(const void* address) noexcept {
  const counter::Devices& devices = counter::devices;
  if (!devices.several_are_used) {
    const DeviceIndex home = devices.home;
    return home >= 0 && ledger_of(home).lists(address) ? home : Call::kAnyDevice;
  }
  for (DeviceIndex device = 0; device < devices.count; ++device) {
    if (ledger_of(device).lists(address)) return device;
  }
  return Call::kAnyDevice;
}

void free_now(void* address, const std::optional<retention::Launch>& launch) {
  if (direct::free(address)) return;
  const DeviceIndex device = device_that_lists(address);
  const auto block = device >= 0 ? ledger_of(device).unlist(address) : std::nullopt;
  if (!block || block->pool == kNoPool) return free_natively(address, device, block);
  if (!retention::park({device, block->pool}, address, *block, launch)) {
    free_natively(address, device, block);
  }
  pools::block_was_freed(device, *block);
}

bool anything_is_due() noexcept {
  return pools::flags.release_is_due || direct::has_deferred_frees();
}

// Whether a free needs no Call. A workspace that a graph may use is kept whole, and so needs one.
// free_block() comes here only for a rare state, so any new one must be a RareFlag.
bool is_ordinary(const void* address, const Call::Thread& thread) noexcept {
  const bool is_nested = thread.innermost != nullptr || thread.freeing != nullptr;
  if (is_nested || is_forked_child || anything_is_due() || mode::was_uncached() ||
      direct::has_live_blocks()) {
    return false;
  }
  const DeviceIndex home = counter::devices.home;
  if (counter::devices.several_are_used || home < 0) return device_that_lists(address) < 0;
  return !ledger_of(home).keeps_any_whole() || !ledger_of(home).keeps_whole(address);
}

[[gnu::cold, gnu::noinline]] void free_with_a_call(void* address) try {
  if (is_forked_child) return;
  workspaces::take_over(address) ? free_unused_workspaces() : free_now(address, std::nullopt);
  give_back_what_is_due();
} catch (const std::bad_alloc&) {
  // A deleter runs in destructors. With a claim lost, no early release is known to be safe.
  pools::flags.releasing = false;
}

[[gnu::noinline]] void free_with_care(void* address, Call::Thread& thread) {
  if (address == nullptr) return;
  if (!is_ordinary(address, thread)) return free_with_a_call(address);
  thread.freeing = address;
  mode::native_deleter(address);
}

}  // namespace

// An ordinary free is a tail call. See docs/architecture.md.
[[gnu::hot, gnu::flatten]] void free_block(void* address) {
  Call::Thread& thread = Call::this_thread();
  const DeviceIndex home = counter::devices.home.load(std::memory_order_relaxed);
  if (RareFlag::any() || unlikely(thread.innermost != nullptr) ||
      unlikely(thread.freeing != nullptr) || unlikely(address == nullptr) || unlikely(home < 0) ||
      unlikely(ledger_of(home).keeps_any_whole())) {
    return free_with_care(address, thread);
  }
  thread.freeing = address;
  mode::native_deleter(address);
}

[[gnu::noinline]] void free_unused_workspaces() {
  for (const auto& [address, launch] : workspaces::take_unused()) free_now(address, launch);
}

void give_back_what_is_due() noexcept {
  if (!anything_is_due() || Call::innermost() != nullptr) return;
  direct::finish_deferred_frees();
  pools::release_due();
}

}  // namespace memwatch::cuda::deleter
