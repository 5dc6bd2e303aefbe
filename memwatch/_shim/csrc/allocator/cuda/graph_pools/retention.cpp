#include "allocator/cuda/graph_pools/retention.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>

#include "allocator/cuda/mode.h"
#include "core/ledger.h"

namespace memwatch::cuda::retention {
namespace {

struct Block {
  Origin origin;
  size_t requested_bytes;
  size_t size = 0;
  bool may_be_parked = true;
};

struct Claim {
  std::optional<std::pair<graphs::Tick, graphs::Tick>> life;
  Launch launch;

  bool stands(const PoolKey& pool) const {
    return life ? graphs::overlap(pool, life->first, life->second) : !launch.expired();
  }
};

struct Parked {
  ParkedBlock block;
  Claim claim;
};

struct Pool {
  std::vector<Parked> parked;
  std::vector<Claim> claims;  // on blocks that the native allocator has back
  int routings = 0;
  int sweeps = 0;  // under way
  bool was_swept = false;

  // During a sweep, the native allocator would release the block at once.
  bool parks() const { return sweeps > 0 || (routings == 0 && !was_swept); }

  void add(const Claim& claim) {
    const bool is_repeat = !claims.empty() && claim.life && claims.back().life == claim.life;
    if (!is_repeat) claims.push_back(claim);
  }
};

// Lock order: after the registry of pools and the known workspaces, and before a ledger's.
struct State {
  std::mutex mutex;
  std::unordered_map<void*, Block> blocks;
  std::map<PoolKey, Pool> pools;
  bool has_parked = false;
};
State& state = *new State;
thread_local void* awaits_its_size = nullptr;
thread_local bool this_thread_is_unparking = false;

// With no `launch`, the claim is that of the graphs captured in the block's life.
bool claim(void* address, std::optional<Launch> launch, bool may_park) {
  std::lock_guard guard(state.mutex);
  const auto node = state.blocks.extract(address);
  if (!node) return false;
  const Block& block = node.mapped();
  const auto found = state.pools.find(block.origin.pool);
  if (found == state.pools.end()) return false;
  auto& [key, pool] = *found;
  const Claim claim = launch ? Claim{std::nullopt, *launch}
                             : Claim{std::pair(block.origin.born, graphs::now()), {}};
  if (!claim.stands(key)) return false;
  if (!may_park || !pool.parks() || (!block.may_be_parked && pool.sweeps == 0)) {
    pool.add(claim);
    return false;
  }
  pool.parked.push_back({{address, block.size, block.requested_bytes}, claim});
  state.has_parked = true;
  Ledger& ledger = ledger_of(key.first);
  ledger.add_direct(-static_cast<int64_t>(block.size), 0, address);
  ledger.add_pool_request(Owner::kGraph, -static_cast<int64_t>(block.requested_bytes));
  return true;
}

// Drops the claims that have expired, lets `change` alter the pool, and then hands over the parked
// blocks that have no claim, or all of them if `change` returns true.
template <class Change>
void settle(const PoolKey& key, Change change) {
  std::vector<void*> blocks;
  {
    std::lock_guard guard(state.mutex);
    const auto found = state.pools.find(key);
    if (found == state.pools.end()) return;
    Pool& pool = found->second;
    while (!pool.claims.empty() && !pool.claims.back().stands(key)) pool.claims.pop_back();
    const bool all = change(pool);
    for (const Parked& parked : std::exchange(pool.parked, {})) {
      const bool is_claimed = parked.claim.stands(key);
      if (is_claimed && !all) {
        pool.parked.push_back(parked);
        continue;
      }
      if (is_claimed) pool.add(parked.claim);
      blocks.push_back(parked.block.address);
    }
  }
  this_thread_is_unparking = true;
  const auto done = c10::make_scope_exit([] { this_thread_is_unparking = false; });
  for (void* block : blocks) mode::native_deleter(block);
}

template <class Change>
void with_block(void* address, Change change) {
  std::lock_guard guard(state.mutex);
  if (const auto found = state.blocks.find(address); found != state.blocks.end()) {
    change(found->second);
  }
}

}  // namespace

ThreadSerial this_thread() noexcept {
  static std::atomic<ThreadSerial> last{0};
  thread_local const ThreadSerial serial = ++last;
  return serial;
}

void allocated(const PoolKey& pool, void* block, size_t requested_bytes) {
  std::lock_guard guard(state.mutex);
  state.blocks.insert_or_assign(block,
                                Block{{pool, this_thread(), graphs::now()}, requested_bytes});
  awaits_its_size = block;
}

// The block is still known only if its free has bypassed the shim's deleter.
void freed(void* block) { claim(block, std::nullopt, /*may_park=*/false); }

void allocated_bytes_changed(int64_t change) {
  if (void* const address = std::exchange(awaits_its_size, nullptr)) {
    with_block(address, [&](Block& block) { block.size = change; });
  }
}

bool is_unparking() noexcept { return this_thread_is_unparking; }

std::optional<Origin> origin_of(void* address) {
  std::optional<Origin> origin;
  with_block(address, [&](const Block& block) { origin = block.origin; });
  return origin;
}

void never_park(void* address) {
  with_block(address, [](Block& block) { block.may_be_parked = false; });
}

void track(const PoolKey& pool) {
  std::lock_guard guard(state.mutex);
  state.pools.try_emplace(pool);
}

void forget(const PoolKey& pool) {
  std::lock_guard guard(state.mutex);
  state.pools.erase(pool);
}

void leave_to_torch(const PoolKey& pool) {
  routing_begins(pool);  // so that no more is parked
  forget(pool);
}

bool park(void* block) { return claim(block, std::nullopt, /*may_park=*/true); }

bool park_workspace(void* block, Launch launch) {
  return claim(block, std::move(launch), /*may_park=*/true);
}

void unpark(const PoolKey& key) {
  settle(key, [](Pool&) { return true; });
}

void routing_begins(const PoolKey& key) {
  settle(key, [&](Pool& pool) {
    auto& claims = pool.claims;  // a pool that graphs share can live for ever
    const auto has_expired = [&](const Claim& claim) { return !claim.stands(key); };
    claims.erase(std::remove_if(claims.begin(), claims.end(), has_expired), claims.end());
    ++pool.routings;
    return true;
  });
}

void routing_has_ended(const PoolKey& key) {
  settle(key, [](Pool& pool) {
    pool.routings = std::max(0, pool.routings - 1);
    return false;
  });
}

Sweep::Sweep(const PoolKey& key) : pool_(key) {
  settle(key, [&](Pool& pool) {
    ++pool.sweeps;
    is_safe_ = pool.claims.empty();
    return false;
  });
}

// While one sweep is under way, another must not hand over what is parked.
Sweep::~Sweep() try {
  settle(pool_, [](Pool& pool) {
    pool.was_swept = true;
    pool.sweeps = std::max(0, pool.sweeps - 1);
    return pool.sweeps == 0;
  });
} catch (const std::exception&) {
  return;  // CUDA has failed already, and the job hears of that from torch
}

std::vector<PoolKey> claimed_pools() {
  std::lock_guard guard(state.mutex);
  std::vector<PoolKey> keys;
  for (const auto& [key, pool] : state.pools) {
    if (!pool.claims.empty() || !pool.parked.empty()) keys.push_back(key);
  }
  return keys;
}

std::optional<std::vector<ParkedBlock>> parked_on(DeviceIndex device) {
  std::lock_guard guard(state.mutex);
  if (!state.has_parked) return std::nullopt;
  std::vector<ParkedBlock> blocks;
  for (const auto& [key, pool] : state.pools) {
    if (key.first != device) continue;
    for (const Parked& parked : pool.parked) blocks.push_back(parked.block);
  }
  return blocks;
}

}  // namespace memwatch::cuda::retention
