#include "allocator/cuda/counting/lifetimes.h"

#include <atomic>

#include "allocator/cuda/captures.h"
#include "allocator/cuda/graph_pools/pools.h"
#include "allocator/cuda/graph_pools/retention.h"
#include "allocator/cuda/graph_pools/workspaces.h"
#include "allocator/cuda/mode.h"
#include "allocator/cuda/uncached/direct.h"

namespace memwatch::cuda::lifetimes {
namespace {

thread_local int depth_inside_native = 0;
bool is_forked_copy = false;

// With caching on and release off, workspaces live and die as in stock torch.
bool guards_workspaces() { return mode::is_direct() || pools::releasing; }

void free_now(void* block) {
  if (direct::free(block)) return;
  if (!mode::was_uncached()) return mode::native_deleter(block);
  try {
    mode::native_deleter(block);
  } catch (const c10::Error&) {  // a raw block from torch's own uncached path
    C10_CUDA_CHECK(cudaFree(block));
  }
}

void free_unused_workspaces() {
  for (const auto& [block, launch] : workspaces::take_unused()) {
    if (!retention::park_workspace(block, launch)) free_now(block);
  }
}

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
  if (pools::releasing) workspaces::evict_unused();
  free_unused_workspaces();
  pools::look_again_at_claims();
  give_back_what_is_due();
}

[[gnu::noinline]] void free_with_care(void* block) {
  if (block == nullptr || is_forked_copy) return;
  if (workspaces::take_over(block)) {
    free_unused_workspaces();
  } else if (!pools::are_followed || !retention::park(block)) {
    free_now(block);
  }
  give_back_what_is_due();
}

}  // namespace

void give_back_what_is_due() noexcept {
  if ((!pools::release_is_due && !direct::has_deferred_frees()) || depth_inside_native > 0) return;
  direct::finish_deferred_frees();
  pools::release_due();
}

// With no pool, a free can make nothing due, and so it is a tail call. See docs/architecture.md.
[[gnu::hot]] void free_block(void* block) {
  const bool is_usual = block != nullptr && !is_forked_copy && !pools::are_followed &&
                        !direct::has_live_blocks() && !direct::has_deferred_frees() &&
                        !mode::was_uncached();
  is_usual ? mode::native_deleter(block) : free_with_care(block);
}

void adopt(c10::DataPtr& block) noexcept {
  if (mode::wraps_deleters.load(std::memory_order_relaxed)) {
    (void)block.compare_exchange_deleter(mode::native_deleter, free_block);
  }
}

InsideNative::InsideNative() noexcept : depth_(&depth_inside_native) {
  asm("" : "+r"(depth_));  // or the compiler would look the thread-local up a second time
  ++*depth_;
}

InsideNative::~InsideNative() { --*depth_; }

void begin_routing(const PoolKey& pool, std::function<bool(cudaStream_t)> filter) {
  catch_up_between_matmuls();
  const bool is_capture = captures::begin_routing(pool, filter);
  // The native allocator calls this for each allocation while the routing lasts.
  auto noting_streams = [device = pool.first, filter = std::move(filter)](cudaStream_t stream) {
    if (const auto current = c10::cuda::getCurrentCUDAStream(device); current == stream) {
      workspaces::note_stream(current);
    }
    return filter(stream);
  };
  try {
    native->beginAllocateToPool(pool.first, pool.second, std::move(noting_streams));
  } catch (...) {
    captures::cancel_routing(pool, is_capture);
    throw;
  }
  pools::reference_taken(pool, /*by_mem_pool=*/false);
  retention::routing_begins(pool);
  if (!is_capture) return;
  const auto stream = c10::cuda::getCurrentCUDAStream(pool.first);
  if (pools::releasing) graphs::capture_begins(pool, stream);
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

void release_reference(const PoolKey& pool) {
  if (is_forked_copy) return native->releasePool(pool.first, pool.second);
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

void graph_is_going(graphs::Name graph) noexcept {
  if (is_forked_copy || !graphs::is_going(graph)) return;
  pools::look_again_at_claims();
  give_back_what_is_due();
}

void capture_has_failed() {
  for ([[maybe_unused]] const auto& finished : settle_finished_captures()) {
#if MEMWATCH_TORCH <= 212
    // These versions also never drop the failed graph's reference to its pool.
    if (finished.left_routing && pools::releasing) release_reference(finished.pool);
#endif
  }
  catch_up_between_matmuls();
}

void catch_up() {
  if (!settle_finished_captures().empty()) free_unused_workspaces();
  give_back_what_is_due();
}

void after_fork_in_child() noexcept { is_forked_copy = native != nullptr && native->initialized(); }

}  // namespace memwatch::cuda::lifetimes
