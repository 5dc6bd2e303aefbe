#include "allocator/cpu.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <array>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "core/ledger.h"
#include "record/publisher.h"
#include "timeline/timeline.h"
#include "torch/vtable.h"

namespace memwatch::cpu {
namespace {

// Sizes are kept on the side, because mkldnn needs a block's context to be its address, which rules
// out a header or a context object. The ledger changes under the shard's lock, so that a forked
// child finds the two in step.
struct alignas(64) Shard {
  std::mutex mutex;
  ska::flat_hash_map<void*, int64_t> sizes;
};
auto& shards = *new std::array<Shard, 13>;

Shard& shard_of(void* block) noexcept {
  return shards[reinterpret_cast<uintptr_t>(block) / 64 % shards.size()];
}

using AllocateFn = c10::DataPtr (*)(c10::Allocator*, size_t);
AllocateFn torch_allocate = nullptr;
c10::DeleterFnPtr torch_free = nullptr;

void counted_free(void* block) {
  {
    Shard& shard = shard_of(block);
    std::lock_guard guard(shard.mutex);
    // Blocks from before counting began come here too, through raw_deleter().
    if (const auto found = shard.sizes.find(block); found != shard.sizes.end()) {
      ledger_of(kCpu).add_direct(-found->second, -found->second, block);
      shard.sizes.erase(found);
    }
  }
  torch_free(block);
}

void count(void* block, int64_t bytes) noexcept {
  Shard& shard = shard_of(block);
  std::lock_guard guard(shard.mutex);
  try {
    int64_t& size = shard.sizes[block];
    // The last block at this address was freed through a deleter fetched before counting began.
    if (size != 0) ledger_of(kCpu).add_direct(-size, -size, block);
    size = bytes;
    ledger_of(kCpu).add_direct(bytes, bytes, block);
  } catch (const std::bad_alloc&) {
    // The job has its memory, and that matters more than the count.
  }
}

c10::DataPtr counted_allocate(c10::Allocator* allocator, size_t bytes) try {
  if (origins::are_wanted.load(std::memory_order_relaxed)) {
    ledger_of(kCpu).with_watch([](Watch& watch) { watch.settle(); });
    origins::note(bytes);
  }
  c10::DataPtr block = torch_allocate(allocator, bytes);
  if (block.compare_exchange_deleter(torch_free, counted_free) && block) count(block.get(), bytes);
  return block;
} catch (const c10::Error&) {
  ledger_of(kCpu).count_oom(bytes);
  publisher::publish_now();
  timeline::write_now();
  throw;
}

c10::DeleterFnPtr counted_raw_deleter(const c10::Allocator*) { return counted_free; }

}  // namespace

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

void before_fork() noexcept {
  for (Shard& shard : shards) shard.mutex.lock();
}

void after_fork() noexcept {
  for (Shard& shard : shards) shard.mutex.unlock();
}

}  // namespace memwatch::cpu
