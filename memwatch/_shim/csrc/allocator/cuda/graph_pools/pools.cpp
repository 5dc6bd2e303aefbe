#include "allocator/cuda/graph_pools/pools.h"

#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "allocator/cuda/captures.h"
#include "allocator/cuda/graph_pools/expandable.h"
#include "allocator/cuda/graph_pools/retention.h"
#include "base/warning.h"
#include "core/events.h"
#include "core/ledger.h"
#include "timeline/nvtx.h"

namespace memwatch::cuda::pools {

std::atomic<bool> are_followed{false};
std::atomic<bool> releasing{false};
std::atomic<bool> release_is_due{false};

namespace {

struct Pool {
  Owner owner = Owner::kAnyone;
  bool is_adopted = false;  // older than the shim or than releasing, so its death goes unseen
  bool has_unowned_tensors = false;
  int references = 0;
  int64_t bytes = 0;
  int64_t live_blocks = 0;
  expandable::Account expandable;

  bool is_dead() const { return !is_adopted && references == 0; }
};

// Lock order: after the native allocator's, whose trace arrives under it, and before a ledger's.
struct Registry {
  std::mutex mutex;
  std::map<PoolKey, Pool> pools;
  std::set<PoolKey> due;
  std::map<PoolKey, MempoolId_t> moved_handles;
  c10::CaptureId_t last_spare_id = c10::CaptureId_t{1} << 62;
};
Registry& registry = *new Registry;
thread_local bool this_thread_is_releasing = false;

void change_bytes(DeviceIndex device, Pool& pool, int64_t change) {
  pool.bytes += change;
  ledger_of(device).add_pool(pool.owner, change, this_thread_is_releasing ? -change : 0);
}

void change_blocks(DeviceIndex device, Pool& pool, int change, int64_t requested_bytes) {
  pool.live_blocks += change;
  ledger_of(device).add_pool_request(pool.owner, change * requested_bytes);
}

void make_due(const PoolKey& key, const Pool& pool) {
  if (!releasing || !pool.is_dead() || pool.owner != Owner::kGraph || pool.has_unowned_tensors)
    return;
  registry.due.insert(key);
  release_is_due = true;
}

void forget_if_gone(const PoolKey& key, const Pool& pool) {
  if (!pool.is_dead() || pool.bytes != 0) return;
  retention::forget(key);
  registry.pools.erase(key);
}

void follow(const TraceEntry& entry) noexcept {
  if (entry.mempool_ == kNoPool) return;
  const PoolKey key{entry.device_, entry.mempool_};
  std::lock_guard guard(registry.mutex);
  const auto found = registry.pools.find(key);
  if (found == registry.pools.end()) return;
  Pool& pool = found->second;
  const auto size = static_cast<int64_t>(entry.size_);
  void* const block = reinterpret_cast<void*>(entry.addr_);
  switch (entry.action_) {
    case TraceEntry::ALLOC:
      change_blocks(key.first, pool, 1, size);
      retention::allocated(key, block, size);
      break;
    case TraceEntry::FREE_REQUESTED:
      change_blocks(key.first, pool, -1, retention::is_unparking() ? 0 : size);
      retention::freed(block);
      if (!this_thread_is_releasing) make_due(key, pool);
      break;
    case TraceEntry::SEGMENT_MAP:
      pool.expandable.mapped();
      [[fallthrough]];
    case TraceEntry::SEGMENT_ALLOC:
      change_bytes(key.first, pool, size);
      break;
    case TraceEntry::SEGMENT_UNMAP:
      pool.expandable.unmapped();
      [[fallthrough]];
    case TraceEntry::SEGMENT_FREE:
      change_bytes(key.first, pool, -size);
      forget_if_gone(key, pool);
      break;
    default:
      break;
  }
}

// The trace slows every allocation, so a job that has no pool does without it.
void start_following() {
  are_followed = true;
  static std::once_flag once;
  std::call_once(once, [] { native->attachAllocatorTraceTracker(follow); });
}

// Only ids that capture_begin makes for itself are known to be a graph's.
Owner owner_by_id(MempoolId_t id) { return id.first != 0 ? Owner::kGraph : Owner::kAnyone; }

// A MemPool takes its reference on one device, and can then be used on any.
bool is_a_mem_pools(MempoolId_t id) {
  for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    const auto found = registry.pools.find({device, id});
    if (found != registry.pools.end() && found->second.owner == Owner::kUser) return true;
  }
  return false;
}

bool native_would_refuse([[maybe_unused]] DeviceIndex device) {
#ifdef MEMWATCH_HAS_markCaptureBegin
  return false;
#else
  return captures::has_routing(device);  // this torch takes any routing for a capture
#endif
}

// Returns whether the native allocator can be asked to release the pool now.
bool prepare(const PoolKey& key) {
  std::unique_lock guard(registry.mutex);
  auto found = registry.pools.find(key);
  if (found == registry.pools.end()) return true;  // empty, but torch still has an entry for it
  if (!found->second.is_dead() || found->second.has_unowned_tensors) return false;
  if (!found->second.expandable.is_in_use()) return true;

  expandable::Account account = found->second.expandable;
  const int64_t live_blocks = found->second.live_blocks;
  guard.unlock();
  const bool safe = account.allows_release(key, live_blocks);
  guard.lock();
  found = registry.pools.find(key);
  if (found != registry.pools.end()) found->second.expandable.keep_verdict_of(account);
  guard.unlock();
  if (safe) {
    // cudaFree waits for a replay on any stream; unmapping waits for the capture stream alone.
    const c10::cuda::CUDAGuard on_device(key.first);
    C10_CUDA_CHECK(cudaDeviceSynchronize());
  }
  return safe;
}

// The native allocator releases a pool id on all devices at once, so all must be ready for it.
// Returns false if the release has to be tried again later.
bool release(const PoolKey& key) {
  std::vector<PoolKey> dead{key};
  {
    std::lock_guard guard(registry.mutex);
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      const auto found = registry.pools.find({device, key.second});
      if (device != key.first && found != registry.pools.end() && found->second.is_dead()) {
        dead.push_back(found->first);
      }
    }
  }
  for (const PoolKey& each : dead) {
    if (native_would_refuse(each.first)) return false;
  }
  std::list<retention::Sweep> sweeps;
  for (const PoolKey& each : dead) sweeps.emplace_back(each);
  // It falls due again when a claim expires or one of its blocks is freed.
  const auto is_safe = [](const retention::Sweep& sweep) { return bool(sweep); };
  if (!std::all_of(sweeps.begin(), sweeps.end(), is_safe)) return true;
  if (!std::all_of(dead.begin(), dead.end(), prepare)) return true;
  const c10::cuda::CUDAGuard on_device(key.first);
  const auto released = [&] {
    return ledger_of(key.first).read(kLifetimeWindow).graph_pool_released_bytes;
  };
  const int64_t before = released();
  native->emptyCache(key.second);
  if (const int64_t bytes = released() - before) {
    events::add_incident(events::Event::kPoolRelease, key.first, bytes);
    if (nvtx::is_on) nvtx::mark("graph pool released");
  }
  return true;
}

}  // namespace

void adopt_existing() {
  for (const auto& segment : native_segments()) {
    if (segment.owner_private_pool_id == kNoPool) continue;
    start_following();
    std::lock_guard guard(registry.mutex);
    Pool& pool = registry.pools[{segment.device, segment.owner_private_pool_id}];
    pool.owner = owner_by_id(segment.owner_private_pool_id);
    pool.is_adopted = true;
    for (const auto& block : segment.blocks) {
      change_blocks(segment.device, pool, block.allocated, block.requested_size);
    }
    change_bytes(segment.device, pool, segment.total_size);
  }
}

bool any_live_blocks() {
  std::lock_guard guard(registry.mutex);
  return std::any_of(registry.pools.begin(), registry.pools.end(),
                     [](const auto& entry) { return entry.second.live_blocks > 0; });
}

void start_releasing() {
  std::lock_guard guard(registry.mutex);
  if (releasing.exchange(true)) return;
  for (auto& [key, pool] : registry.pools) pool.is_adopted = true;
}

void reference_taken(const PoolKey& key, bool by_mem_pool) {
  start_following();
  const bool is_first = native->getPoolUseCount(key.first, key.second) == 1;
  std::lock_guard guard(registry.mutex);
  const auto [found, is_new] = registry.pools.try_emplace(key);
  Pool& pool = found->second;
  if (is_first && pool.bytes == 0 && (is_new || pool.is_adopted)) {
    pool = Pool();
    pool.owner = by_mem_pool || is_a_mem_pools(key.second) ? Owner::kUser : Owner::kGraph;
    if (releasing && pool.owner == Owner::kGraph) retention::track(key);
  } else if (is_new) {  // older than the shim, and empty until now
    pool.owner = owner_by_id(key.second);
    pool.is_adopted = true;
  }
  ++pool.references;
}

bool reference_dropped(const PoolKey& key) {
  std::lock_guard guard(registry.mutex);
  const auto found = registry.pools.find(key);
  if (found == registry.pools.end()) return false;
  Pool& pool = found->second;
  --pool.references;
  if (!pool.is_dead()) return false;
  make_due(key, pool);
  forget_if_gone(key, pool);
  return true;
}

void never_release(const PoolKey& key) {
  {
    std::lock_guard guard(registry.mutex);
    const auto found = registry.pools.find(key);
    if (found != registry.pools.end()) found->second.has_unowned_tensors = true;
  }
  retention::leave_to_torch(key);
}

void look_again_at_claims() {
  std::lock_guard guard(registry.mutex);
  for (const PoolKey& key : retention::claimed_pools()) {
    const auto found = registry.pools.find(key);
    if (found != registry.pools.end()) make_due(key, found->second);
  }
}

bool is_kept_for_a_claim(const PoolKey& key) {
  std::lock_guard guard(registry.mutex);
  const auto found = registry.pools.find(key);
  if (found == registry.pools.end() || !found->second.is_dead()) return false;
  const auto claimed = retention::claimed_pools();
  return std::count(claimed.begin(), claimed.end(), key) != 0;
}

void move_handle_on(const PoolKey& handle) {
  std::lock_guard guard(registry.mutex);
  registry.moved_handles[handle] = {0, ++registry.last_spare_id};
}

PoolKey pool_of(DeviceIndex device, MempoolId_t handle) {
  std::lock_guard guard(registry.mutex);
  const auto moved = registry.moved_handles.find({device, handle});
  return {device, moved == registry.moved_handles.end() ? handle : moved->second};
}

MempoolId_t handle_of(DeviceIndex device, MempoolId_t pool) {
  std::lock_guard guard(registry.mutex);
  for (const auto& [handle, moved_to] : registry.moved_handles) {
    if (handle.first == device && moved_to == pool) return handle.second;
  }
  return pool;
}

void release_due() noexcept {
  if (!release_is_due || !releasing || this_thread_is_releasing) return;
  const captures::Pass pass;
  if (!pass) return;
  std::set<PoolKey> due;
  {
    std::lock_guard guard(registry.mutex);
    due.swap(registry.due);
    release_is_due = false;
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
      release_is_due = true;
    }
  }
  this_thread_is_releasing = false;
}

}  // namespace memwatch::cuda::pools
