#include "backends/cuda/allocator/graph_pools/graphs.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <map>
#include <optional>
#include <thread>

#include "base/locks.h"

namespace memwatch::cuda::graphs {
namespace {

constexpr Tick kUnderWay = std::numeric_limits<Tick>::max();

struct Graph {
  PoolKey pool;
  cudaStream_t stream;
  Tick begin;
  Name name = 0;
  std::thread::id going_on{};  // the thread whose next release of the pool is this graph's
};

struct Living {
  Mutex<LockRank::kGraphs> mutex;
  std::multimap<Tick, Graph> by_end;
  std::atomic<Tick> clock{0};
};
Living& living = *new Living;
thread_local std::optional<PoolKey> dropped_by_nobody;

}  // namespace

Tick now() noexcept { return living.clock; }

void capture_begins(const PoolKey& pool, cudaStream_t stream) {
  std::lock_guard guard(living.mutex);
  living.by_end.emplace(kUnderWay, Graph{pool, stream, ++living.clock});
}

void capture_has_ended(const PoolKey& pool, cudaStream_t stream) {
  std::lock_guard guard(living.mutex);
  for (auto each = living.by_end.lower_bound(kUnderWay); each != living.by_end.end(); ++each) {
    if (each->second.pool != pool || each->second.stream != stream) continue;
    living.by_end.emplace(++living.clock, each->second);
    living.by_end.erase(each);
    return;
  }
}

bool overlap(const PoolKey& pool, Tick born, Tick died) {
  std::lock_guard guard(living.mutex);
  return std::any_of(living.by_end.upper_bound(born), living.by_end.end(), [&](const auto& each) {
    return each.second.begin <= died && each.second.pool != pool;
  });
}

void name(cudaStream_t stream, Name name) {
  std::lock_guard guard(living.mutex);
  for (auto& [end, graph] : living.by_end) {
    if (graph.name == name) graph.name = 0;
    if (end == kUnderWay && graph.stream == stream) graph.name = name;
  }
}

bool is_going(Name name) {
  std::lock_guard guard(living.mutex);
  const auto found = std::find_if(living.by_end.begin(), living.by_end.end(),
                                  [&](const auto& each) { return each.second.name == name; });
  if (found == living.by_end.end()) return false;
  found->second.going_on = std::this_thread::get_id();
  if (std::exchange(dropped_by_nobody, std::nullopt) != found->second.pool) return false;
  living.by_end.erase(found);
  return true;
}

void reference_dropped(const PoolKey& pool, bool was_last) {
  std::lock_guard guard(living.mutex);
  const size_t before = living.by_end.size();
  for (auto each = living.by_end.begin(); each != living.by_end.end();) {
    const Graph& graph = each->second;
    const bool is_gone = was_last || graph.going_on == std::this_thread::get_id();
    each = graph.pool == pool && is_gone ? living.by_end.erase(each) : std::next(each);
  }
  dropped_by_nobody = living.by_end.size() == before ? std::optional(pool) : std::nullopt;
}

}  // namespace memwatch::cuda::graphs
