#include "backends/cuda/allocator/graph_pools/retention.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "backends/cuda/allocator/call.h"
#include "backends/cuda/allocator/mode.h"

namespace memwatch::cuda::retention {
namespace {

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

struct State {
  Mutex<LockRank::kRetention> mutex;
  std::map<PoolKey, Pool> pools;
  bool has_parked = false;
};
State& state = *new State;

Claim claim_of_graphs(const Block& block) { return {std::pair(block.born, graphs::now()), {}}; }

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
  Call call(Call::kFree, key.first);
  call.subject = Subject::kCountedEarlier;
  for (void* block : blocks) mode::native_deleter(block);
}

}  // namespace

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

bool park(const PoolKey& key, void* address, const Block& block, std::optional<Launch> launch) {
  std::lock_guard guard(state.mutex);
  const auto found = state.pools.find(key);
  const Claim claim = launch ? Claim{std::nullopt, *launch} : claim_of_graphs(block);
  if (found == state.pools.end() || !claim.stands(key)) return false;
  Pool& pool = found->second;
  // Later, it might be too late for torch to record an event on a stream of the job's own.
  if (!pool.parks() || (block.has_external_stream && pool.sweeps == 0)) {
    pool.add(claim);
    return false;
  }
  pool.parked.push_back({{address, block.size, block.requested_bytes}, claim});
  state.has_parked = true;
  ledger_of(key.first).count_free_early(block);
  return true;
}

void claim(const PoolKey& key, const Block& block) {
  std::lock_guard guard(state.mutex);
  const auto found = state.pools.find(key);
  if (found != state.pools.end()) found->second.add(claim_of_graphs(block));
}

size_t parked_in(const PoolKey& key) {
  std::lock_guard guard(state.mutex);
  const auto found = state.pools.find(key);
  return found == state.pools.end() ? 0 : found->second.parked.size();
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

Sweep::Sweep(const PoolKey& key) : pool(key) {
  settle(key, [&](Pool& own) {
    ++own.sweeps;
    is_safe = own.claims.empty();
    return false;
  });
}

// While one sweep is under way, another must not hand over what is parked.
Sweep::~Sweep() try {
  settle(pool, [](Pool& own) {
    own.was_swept = true;
    own.sweeps = std::max(0, own.sweeps - 1);
    return own.sweeps == 0;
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
