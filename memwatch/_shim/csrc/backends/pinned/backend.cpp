// Counts what torch's allocator of pinned memory hands out, and what it keeps.
//
// A block keeps its address and its context, and gets another deleter, which calls torch's. An
// asynchronous copy protects its block through record_event(), which goes by the context and the
// address and never looks at the deleter.
#include <ATen/core/CachingHostAllocator.h>

#include <cstring>
#include <typeinfo>

#include "allocator/profiling/charging.h"
#include "api/bridge.h"
#include "base/fork.h"
#include "core/host_spaces.h"
#include "core/ledger.h"
#include "torch/vtable.h"

namespace memwatch::pinned {
namespace {

using host_spaces::kPinned;

// Asking torch for its total takes 2 us, and each `.item()` pins a few bytes.
constexpr int64_t kLargeBytes = 64 << 10, kSmallBlocksBetweenAsks = 256;

using AllocateFn = c10::DataPtr (*)(at::HostAllocator*, size_t);
using EmptyCacheFn = void (*)(at::HostAllocator*);
at::HostAllocator* torchs_allocator = nullptr;
AllocateFn torch_allocate = nullptr;
EmptyCacheFn torch_empty_cache = nullptr;
std::atomic<c10::DeleterFnPtr> torch_free{nullptr};

SpinLock<LockRank::kPinned> totals_lock;
int64_t allocated_bytes = 0, reserved_bytes = 0, small_blocks = 0;
bool is_forked = false;  // torch's own locks may then be held by a thread that is gone

const ForkHandler fork_handler(
    LockRank::kPinned, [] { totals_lock.lock(); },
    [](bool in_child) {
      is_forked |= in_child && reserved_bytes > 0;
      totals_lock.unlock();
    });

// Up to torch 2.9, `allocated_bytes` leaves the cache out.
template <class Stats>
auto total_of(const Stats& stats, int) -> decltype(stats.reserved_bytes.current) {
  return stats.reserved_bytes.current;
}
template <class Stats>
int64_t total_of(const Stats& stats, long) {
  return stats.allocated_bytes.current;
}

// Only on the job's threads. One of memwatch's could be holding torch's locks as the job forks.
void ask_for_the_total() noexcept try {
  if (is_forked) return;
  const int64_t total = total_of(torchs_allocator->get_stats(), 0);
  std::lock_guard guard(totals_lock);
  reserved_bytes = std::max(total, allocated_bytes);
  ledger_of(kPinned).set_cached_reserved(reserved_bytes);
} catch (const std::exception&) {
}

int64_t rounding_of(const void* context, int64_t requested_bytes) noexcept {
  return static_cast<const at::HostBlock<c10::Stream>*>(context)->size_ - requested_bytes;
}

// Blocks are listed by their contexts, since a deleter gets nothing else.
void counted_free(void* context) {
  std::unique_lock lock(totals_lock);
  const auto block = ledger_of(kPinned).unlist(context);
  if (block) {
    host_spaces::pinned_rounding_bytes -= rounding_of(context, block->size);
    allocated_bytes -= block->size;
    ledger_of(kPinned).set_cached_allocated(allocated_bytes, Subject::kListed, block->charge);
  }
  lock.unlock();
  torch_free.load()(context);
  if (block && block->size >= kLargeBytes) ask_for_the_total();  // torch may not have cached it
}

bool is_a_cached_block(const c10::DataPtr& block, size_t bytes) noexcept {
  if (!block || block.get_context() == block.get()) return false;
  c10::DeleterFnPtr known = nullptr;
  torch_free.compare_exchange_strong(known, block.get_deleter());
  const auto& own = *static_cast<const at::HostBlock<c10::Stream>*>(block.get_context());
  return block.get_deleter() == torch_free && own.ptr_ == block.get() && own.size_ >= bytes;
}

c10::DataPtr counted_allocate(at::HostAllocator* allocator, size_t bytes) {
  const int64_t size = bytes;
  const Charge charge = charging::for_new_block({size, __builtin_return_address(0)}, /*granule=*/1);
  c10::DataPtr block = torch_allocate(allocator, bytes);
  if (!is_a_cached_block(block, bytes)) return block;
  std::unique_lock lock(totals_lock);
  if (!ledger_of(kPinned).list(block.get_context(), {size, size, charge})) return block;
  [[maybe_unused]] const bool is_swapped = block.compare_exchange_deleter(torch_free, counted_free);
  host_spaces::pinned_rounding_bytes += rounding_of(block.get_context(), size);
  allocated_bytes += size;
  ledger_of(kPinned).set_cached_allocated(allocated_bytes, Subject::kListed, charge);
  const bool should_ask = size >= kLargeBytes || allocated_bytes > reserved_bytes ||
                          ++small_blocks % kSmallBlocksBetweenAsks == 0;
  lock.unlock();
  if (size >= kLargeBytes) host_spaces::pinned_address = reinterpret_cast<uintptr_t>(block.get());
  if (should_ask) ask_for_the_total();
  return block;
}

void counted_empty_cache(at::HostAllocator* allocator) {
  torch_empty_cache(allocator);
  host_spaces::pinned_address = 0;
  ask_for_the_total();
}

constexpr Backend kBackend("pinned", kPinned, /*device_type=*/-1);

// Safe to repeat, and initialises no GPU. With a torch that cannot pin, the figures stay 0.
void start_counting() {
  add_backend(kBackend);
  at::HostAllocator* const allocator = at::getHostAllocator(c10::kCUDA);
  if (allocator == nullptr || torchs_allocator != nullptr) return;
  // Another library's allocator would have other contexts.
  if (std::strstr(typeid(*allocator).name(), "CUDACachingHostAllocator") == nullptr) return;
  torchs_allocator = allocator;
  vtable::Copy<at::HostAllocator> table(*allocator);
  torch_allocate = table.replace(&at::HostAllocator::allocate, counted_allocate);
  torch_empty_cache = table.replace(&at::HostAllocator::empty_cache, counted_empty_cache);
  table.install();
}

MEMWATCH_EXPORT(count_pinned, start_counting, api::Gil::kHeld);

}  // namespace
}  // namespace memwatch::pinned
