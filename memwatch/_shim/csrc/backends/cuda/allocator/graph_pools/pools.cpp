#include "backends/cuda/allocator/graph_pools/pools.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "api/hooks.h"
#include "backends/cuda/allocator/captures.h"
#include "backends/cuda/allocator/graph_pools/expandable.h"
#include "backends/cuda/allocator/graph_pools/retention.h"
#include "base/threads.h"
#include "base/warning.h"

namespace memwatch::cuda::pools {
namespace {

struct Pool {
  Owner owner = Owner::kAnyone;
  bool is_adopted = false;  // older than the shim or than releasing, so its death goes unseen
  bool has_unowned_tensors = false;
  int references = 0;
  int64_t bytes = 0;
  int64_t live_blocks = 0;
  expandable::MappingCount mappings;

  bool is_dead() const { return !is_adopted && references == 0; }
};

struct Registry {
  Mutex<LockRank::kPools> mutex;
  std::map<PoolKey, Pool> pools;
  std::set<PoolKey> due;
  uint64_t segment_changes = 0;

  Pool* find(const PoolKey& key) {
    const auto found = pools.find(key);
    return found == pools.end() ? nullptr : &found->second;
  }

  // One id can be a pool on each device.
  template <class Test>
  std::vector<PoolKey> with_id(MempoolId_t id, Test test) {
    std::vector<PoolKey> keys;
    if (pools.empty()) return keys;  // counting the devices would start CUDA
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      if (const Pool* pool = find({device, id}); pool && test(*pool)) keys.push_back({device, id});
    }
    return keys;
  }
};
Registry& registry = *new Registry;
thread_local bool this_thread_is_releasing = false;

void make_due(const PoolKey& key, const Pool& pool) {
  if (!flags.releasing || !pool.is_dead() || pool.owner != Owner::kGraph) return;
  if (pool.has_unowned_tensors) return;
  registry.due.insert(key);
  flags.release_is_due = true;
}

void forget_if_gone(const PoolKey& key, const Pool& pool) {
  if (!pool.is_dead() || pool.bytes != 0 || pool.live_blocks != 0) return;
  retention::forget(key);
  registry.pools.erase(key);
}

void change_bytes(const PoolKey& key, int64_t change, bool is_mapping) {
  Pool* const pool = registry.find(key);
  if (pool == nullptr) return;
  if (is_mapping) change > 0 ? pool->mappings.mapped() : pool->mappings.unmapped();
  pool->bytes += change;
  ledger_of(key.first).add_pool(pool->owner, change, this_thread_is_releasing ? -change : 0);
  forget_if_gone(key, *pool);
}

// torch takes a segment from a pool only if it is dead, or to make room for its own next block.
bool any_may_shrink(const Call* call) {
  return (call && call->pool != kNoPool) ||
         std::any_of(registry.pools.begin(), registry.pools.end(), [](const auto& each) {
           return each.second.references <= 0 && each.second.bytes > 0;
         });
}

void list_blocks_of(const caching::SegmentInfo& segment, bool are_older) {
  auto* address = reinterpret_cast<const char*>(segment.address);
  for (const auto& each : segment.blocks) {
    Block block{static_cast<int64_t>(each.size), static_cast<int64_t>(each.requested_size)};
    block.pool = segment.owner_private_pool_id;
    block.is_older = are_older;
    if (each.allocated) list(segment.device, address, block);
    address += each.size;
  }
}

// Only ids that capture_begin makes for itself are known to be a graph's.
Owner owner_by_id(MempoolId_t id) { return id.first != 0 ? Owner::kGraph : Owner::kAnyone; }

bool native_would_refuse(DeviceIndex device) {
  return kRoutingBlocksRelease && captures::has_routing(device);
}

// Returns whether the native allocator can be asked to release the pool now.
bool prepare(const retention::Sweep& sweep) {
  if (!sweep.is_safe) return false;
  std::unique_lock guard(registry.mutex);
  Pool* pool = registry.find(sweep.pool);
  if (pool == nullptr) return true;  // empty, but torch still has an entry for it
  if (!pool->is_dead() || pool->has_unowned_tensors) return false;
  if (!pool->mappings.is_in_use()) return true;

  expandable::MappingCount mappings = pool->mappings;
  const int64_t blocks = pool->live_blocks + retention::parked_in(sweep.pool);
  guard.unlock();
  const bool is_safe = mappings.allows_release(sweep.pool, blocks);
  guard.lock();
  if ((pool = registry.find(sweep.pool))) pool->mappings.keep_verdict_of(mappings);
  guard.unlock();
  if (is_safe) {
    // cudaFree waits for a replay on any stream; unmapping waits for the capture stream alone.
    const c10::cuda::CUDAGuard on_device(sweep.pool.first);
    C10_CUDA_CHECK(cudaDeviceSynchronize());
  }
  return is_safe;
}

// The native allocator releases a pool id on all devices at once, so all must be ready for it.
// Returns false if the release has to be tried again later.
bool release(const PoolKey& key) {
  std::unique_lock guard(registry.mutex);
  auto dead = registry.with_id(key.second, [](const Pool& pool) { return pool.is_dead(); });
  guard.unlock();
  if (std::count(dead.begin(), dead.end(), key) == 0) dead.push_back(key);
  for (const PoolKey& each : dead) {
    if (native_would_refuse(each.first)) return false;
  }
  std::list<retention::Sweep> sweeps;
  for (const PoolKey& each : dead) sweeps.emplace_back(each);
  // It falls due again when a claim expires or one of its blocks is freed.
  if (!std::all_of(sweeps.begin(), sweeps.end(), prepare)) return true;
  const c10::cuda::CUDAGuard on_device(key.first);
  const auto released = [&] {
    return ledger_of(key.first).read(kLifetimeWindow).graph_pool_released_bytes;
  };
  const int64_t before = released();
  empty_cache(key.second);
  if (const int64_t bytes = released() - before) show_pool_release(key.first, bytes);
  return true;
}

}  // namespace

void list(DeviceIndex device, const void* address, Block block) noexcept {
  if (block.pool != kNoPool) block.thread = threads::serial(), block.born = graphs::now();
  if (!ledger_of(device).list(address, block) || block.pool == kNoPool) return;
  std::lock_guard guard(registry.mutex);
  if (Pool* const pool = registry.find({device, block.pool})) {
    ++pool->live_blocks;
    ledger_of(device).add_pool_request(pool->owner, block.requested_bytes);
  }
}

void block_was_freed(DeviceIndex device, const Block& block) {
  std::lock_guard guard(registry.mutex);
  const PoolKey key{device, block.pool};
  Pool* const pool = registry.find(key);
  if (pool == nullptr) return;
  ledger_of(device).add_pool_request(pool->owner, -block.requested_bytes);
  --pool->live_blocks;
  make_due(key, *pool);
  forget_if_gone(key, *pool);
}

void list_missing_blocks(DeviceIndex device) {
  for (const auto& segment : native_segments()) {
    const PoolKey key{segment.device, segment.owner_private_pool_id};
    std::unique_lock guard(registry.mutex);
    const Pool* const pool = registry.find(key);
    if (key.first != device || pool == nullptr || !pool->has_unowned_tensors) continue;
    guard.unlock();
    list_blocks_of(segment, /*are_older=*/false);
  }
}

void reserved_bytes_changed(DeviceIndex device, int64_t total, const Call* call) noexcept {
  std::lock_guard guard(registry.mutex);
  ++registry.segment_changes;
  if (device == Call::kAnyDevice) {
    flags.bytes_are_stale = true;
    return;
  }
  const int64_t change = ledger_of(device).set_cached_reserved(total);
  if (call && call->pool != kNoPool && (change > 0) == (call->kind == Call::kAllocate)) {
    // The job can switch expandable segments off, so any loss may be an unmapping.
    const bool is_mapping = change <= 0 || caching::CUDAAllocatorConfig::expandable_segments();
    change_bytes({device, call->pool}, change, is_mapping);
  } else if (change < 0 && any_may_shrink(call)) {
    flags.bytes_are_stale = true;
  }
}

void resize(const PoolKey& pool, int64_t change, bool is_mapping) noexcept {
  std::lock_guard guard(registry.mutex);
  change_bytes(pool, change, is_mapping);
}

[[gnu::noinline]] void reconcile() {
  // If other threads keep changing the segments, the bytes stay stale for the next call.
  for (int attempt = 0; attempt < 3 && flags.bytes_are_stale; ++attempt) {
    std::unique_lock guard(registry.mutex);
    const uint64_t changes = registry.segment_changes;
    guard.unlock();
    std::vector<int64_t> reserved(c10::cuda::device_count());
    std::map<PoolKey, int64_t> bytes;
    for (const auto& segment : native_segments()) {
      reserved[segment.device] += segment.total_size;
      bytes[{segment.device, segment.owner_private_pool_id}] += segment.total_size;
    }
    guard.lock();
    if (registry.segment_changes != changes) continue;
    for (size_t device = 0; device < reserved.size(); ++device) {
      ledger_of(device).set_cached_reserved(reserved[device]);
    }
    for (auto next = registry.pools.begin(); next != registry.pools.end();) {
      auto& [key, pool] = *next++;
      if (bytes[key] < pool.bytes) pool.mappings.lost_count();
      if (bytes[key] != pool.bytes) change_bytes(PoolKey(key), bytes[key] - pool.bytes, false);
    }
    flags.bytes_are_stale = false;
  }
}

void empty_cache(MempoolId_t id) {
  std::unique_lock guard(registry.mutex);
  const auto keys = registry.with_id(id, [](const Pool& pool) { return pool.bytes > 0; });
  guard.unlock();
  {
    Call call(Call::kEmptyCache, keys.size() == 1 ? keys[0].first : Call::kAnyDevice);
    if (keys.size() == 1) call.pool = id;
    native->emptyCache(id);
  }
  reconcile();
}

void adopt(const std::vector<caching::SegmentInfo>& segments) {
  for (const auto& segment : segments) {
    const PoolKey key{segment.device, segment.owner_private_pool_id};
    if (key.second == kNoPool) continue;
    flags.any_exists = true;
    std::unique_lock guard(registry.mutex);
    Pool& pool = registry.pools[key];
    pool.owner = owner_by_id(key.second);
    pool.is_adopted = true;
    change_bytes(key, segment.total_size, false);
    guard.unlock();
    list_blocks_of(segment, /*are_older=*/true);
  }
}

bool any_live_blocks() {
  std::lock_guard guard(registry.mutex);
  return std::any_of(registry.pools.begin(), registry.pools.end(),
                     [](const auto& entry) { return entry.second.live_blocks > 0; });
}

void start_releasing() {
  std::lock_guard guard(registry.mutex);
  if (flags.releasing.exchange(true)) return;
  for (auto& [key, pool] : registry.pools) pool.is_adopted = true;
}

void reference_taken(const PoolKey& key, bool by_mem_pool) {
  flags.any_exists = true;
  const bool is_first = native->getPoolUseCount(key.first, key.second) == 1;
  std::lock_guard guard(registry.mutex);
  const auto [found, is_new] = registry.pools.try_emplace(key);
  Pool& pool = found->second;
  if (is_first && pool.bytes == 0 && (is_new || pool.is_adopted)) {
    pool = Pool();
    // A MemPool takes its reference on one device, and can then be used on any.
    const auto is_users = [](const Pool& each) { return each.owner == Owner::kUser; };
    by_mem_pool = by_mem_pool || !registry.with_id(key.second, is_users).empty();
    pool.owner = by_mem_pool ? Owner::kUser : Owner::kGraph;
    if (flags.releasing && pool.owner == Owner::kGraph) retention::track(key);
  } else if (is_new) {  // older than the shim, and empty until now
    pool.owner = owner_by_id(key.second);
    pool.is_adopted = true;
  }
  ++pool.references;
}

bool reference_dropped(const PoolKey& key) {
  std::lock_guard guard(registry.mutex);
  Pool* const pool = registry.find(key);
  if (pool == nullptr) return false;
  --pool->references;
  if (!pool->is_dead()) return false;
  make_due(key, *pool);
  forget_if_gone(key, *pool);
  return true;
}

void never_release(const PoolKey& key) {
  {
    std::lock_guard guard(registry.mutex);
    if (Pool* const pool = registry.find(key)) pool->has_unowned_tensors = true;
  }
  retention::leave_to_torch(key);
}

void look_again_at_claims() {
  std::lock_guard guard(registry.mutex);
  for (const PoolKey& key : retention::claimed_pools()) {
    if (const Pool* const pool = registry.find(key)) make_due(key, *pool);
  }
}

bool is_kept_for_a_claim(const PoolKey& key) {
  std::lock_guard guard(registry.mutex);
  if (const Pool* const pool = registry.find(key); !pool || !pool->is_dead()) return false;
  const auto claimed = retention::claimed_pools();
  return std::count(claimed.begin(), claimed.end(), key) != 0;
}

void release_due() noexcept {
  if (!flags.release_is_due || !flags.releasing || this_thread_is_releasing) return;
  const captures::NoCaptureGuard no_capture;
  if (!no_capture) return;
  std::set<PoolKey> due;
  {
    std::lock_guard guard(registry.mutex);
    due.swap(registry.due);
    flags.release_is_due = false;
  }
  const RelaxedCapture relaxed;
  this_thread_is_releasing = true;
  for (const PoolKey& key : due) {
    bool done = true;
    try {
      done = release(key);
    } catch (const std::exception& error) {
      // Another thread may have begun routing since the check, which torch meets with an assertion.
      done = !native_would_refuse(key.first);
      if (static std::atomic<bool> said{false}; done && !said.exchange(true)) {
        warn("A graph's pool could not be released, and stays reserved until empty_cache(): ",
             error.what(), "");
      }
    }
    if (!done) {
      std::lock_guard guard(registry.mutex);
      registry.due.insert(key);
      flags.release_is_due = true;
    }
  }
  this_thread_is_releasing = false;
}

}  // namespace memwatch::cuda::pools
