#include "backends/cuda/allocator/counting/pool_calls.h"

#include "backends/cuda/allocator/captures.h"
#include "backends/cuda/allocator/counting/deleter.h"
#include "backends/cuda/allocator/counting/late_start.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/allocator/graph_pools/retention.h"
#include "backends/cuda/allocator/graph_pools/workspaces.h"

namespace memwatch::cuda::pool_calls {
namespace {

// With caching on and release off, workspaces live and die as in stock torch.
bool guards_workspaces() { return mode::is_direct() || pools::flags.releasing; }

std::vector<captures::Finished> settle_finished_captures() {
  auto finished = captures::take_finished();
  for (const auto& [pool, stream, left_routing] : finished) {
    if (left_routing) {
      native->endAllocateToPool(pool.first, pool.second);
      retention::routing_has_ended(pool);
    }
    graphs::capture_has_ended(pool, stream);
    if (guards_workspaces()) workspaces::capture_has_ended(pool);
  }
  return finished;
}

// For the calls that torch makes for a graph or a pool, and so never in the middle of a matmul.
void catch_up_between_matmuls() {
  settle_finished_captures();
  workspaces::this_thread_is_in_no_matmul();
  if (pools::flags.releasing) workspaces::evict_unused();
  deleter::free_unused_workspaces();
  pools::look_again_at_claims();
  deleter::give_back_what_is_due();
}

}  // namespace

void begin_routing(const PoolKey& pool, std::function<bool(cudaStream_t)> filter) {
  catch_up_between_matmuls();
  late_start::need_trace();
  const bool is_capture = captures::begin_routing(pool, filter);
  // The native allocator asks this of each allocation while the routing lasts.
  auto noting = [pool, filter = std::move(filter)](cudaStream_t stream) {
    if (const auto current = c10::cuda::getCurrentCUDAStream(pool.first); current == stream) {
      workspaces::note_stream(current);
    }
    if (!filter(stream)) return false;
    Call* const call = Call::innermost();
    if (call == nullptr || call->kind != Call::kAllocate) return true;
    call->subject = Subject::kInPool;
    call->pool = pool.second;
    return true;
  };
  try {
    native->beginAllocateToPool(pool.first, pool.second, std::move(noting));
  } catch (...) {
    captures::cancel_routing(pool, is_capture);
    throw;
  }
  pools::reference_taken(pool, /*by_mem_pool=*/false);
  retention::routing_begins(pool);
  if (!is_capture) return;
  const auto stream = c10::cuda::getCurrentCUDAStream(pool.first);
  if (pools::flags.releasing) graphs::capture_begins(pool, stream);
  if (guards_workspaces()) {
    workspaces::note_stream(stream);
    workspaces::capture_begins(pool);
  }
}

void end_routing(const PoolKey& pool) {
  if (captures::end_routing(pool)) {
    native->endAllocateToPool(pool.first, pool.second);
    retention::routing_has_ended(pool);
  }
  catch_up_between_matmuls();
}

void take_reference(const PoolKey& pool, PoolAllocator allocator) {
  late_start::need_trace();
  native->createOrIncrefPool(pool.first, pool.second, std::move(allocator));
  pools::reference_taken(pool, /*by_mem_pool=*/true);
}

void release_reference(const PoolKey& pool) {
  if (deleter::is_forked_child) return native->releasePool(pool.first, pool.second);
  settle_finished_captures();
  native->releasePool(pool.first, pool.second);
  const bool was_last = pools::reference_dropped(pool);
  graphs::reference_dropped(pool, was_last);
  if (was_last) workspaces::pool_has_died(pool);
  catch_up_between_matmuls();
}

void capture_is_ending(graphs::Name graph) noexcept {
  try {
    const cudaStream_t origin = c10::cuda::getCurrentCUDAStream();
    graphs::name(origin, graph);
    const auto pool = captures::capture_begun_on(origin);
    if (pool && guards_workspaces()) workspaces::capture_is_ending(*pool, origin);
  } catch (const std::exception&) {
    // The capture then counts as using every workspace, which is safe.
  }
}

void graph_is_going(graphs::Name graph) noexcept try {
  if (deleter::is_forked_child || !graphs::is_going(graph)) return;
  pools::look_again_at_claims();
  deleter::give_back_what_is_due();
} catch (const std::bad_alloc&) {
  // The pool stays for longer, as it does in stock torch.
}

void capture_has_failed() {
  for (const auto& [pool, stream, left_routing] : settle_finished_captures()) {
    if (kFailedCaptureKeepsItsPool && left_routing && pools::flags.releasing)
      release_reference(pool);
  }
  catch_up_between_matmuls();
}

void catch_up() {
  if (!settle_finished_captures().empty()) deleter::free_unused_workspaces();
  deleter::give_back_what_is_due();
}

}  // namespace memwatch::cuda::pool_calls
