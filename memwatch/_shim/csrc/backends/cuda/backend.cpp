// Puts the shim between torch and its native CUDA allocator, and exports what only CUDA has.
#include <optional>
#include <stdexcept>

#include "allocator/gaps.h"
#include "api/bridge.h"
#include "backends/cuda/allocator/call.h"
#include "backends/cuda/allocator/counting/counter.h"
#include "backends/cuda/allocator/counting/late_start.h"
#include "backends/cuda/allocator/counting/pool_calls.h"
#include "backends/cuda/allocator/counting/sampled_stats.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/allocator/mode.h"
#include "backends/cuda/allocator/sampler.h"
#include "backends/cuda/charges.h"
#include "backends/cuda/shim.h"
#include "backends/cuda/timeline/timing.h"
#include "timeline/span_stack.h"
#include "torch/vtable.h"

namespace memwatch::cuda {
namespace {

using api::Gil;

Shim* shim = nullptr;

struct NativeBackend final : Backend {
  constexpr NativeBackend() : Backend("cuda", 0, static_cast<int>(c10::kCUDA)) {}

  bool is_displaced() const noexcept override { return shim != nullptr && caching::get() != shim; }
  void identify_blocks() const override { late_start::need_trace(); }
  void note_workspaces() const override { cuda::note_workspaces(); }
  void start_sampling() const override { sampled_stats::start(); }
  void sample_now() const override {
    pools::reconcile();
    sampler::sample_now();
  }
  void stop_sampling() const override { sampler::stop(); }
  Outside outside(int space) const override { return outside::read(space); }
  std::vector<Gap> gaps(int space) const override { return gaps::read(space, native_segments()); }
  int64_t current_stream(int space) const override {
    return reinterpret_cast<int64_t>(c10::cuda::getCurrentCUDAStream(space).stream());
  }
  bool has_expandable_segments() const override { return cuda::has_expandable_segments(); }
};
constexpr NativeBackend kBackend;
constexpr timing::EventClock kClock{};

// The build has compared names with torch's headers. This catches what names cannot, such as a new
// overload or base class: any entry that the shim shares with a class that overrides nothing.
void require_every_method_forwarded(const Shim& candidate) {
  struct Bare final : Pluggable {
    Bare() : Pluggable({}, {}) {}
    ~Bare() override { asm(""); }  // or clang gives both classes the base's destructor
  } const bare;
  const size_t final_slot = vtable::slot_of(&c10::Allocator::copy_data);
  for (size_t slot = 0; slot < vtable::slot_count<Pluggable>(); ++slot) {
    if (slot != final_slot && vtable::of(candidate)[slot] == vtable::of(bare)[slot]) {
      throw std::runtime_error("This torch's allocator has a virtual method (number " +
                               std::to_string(slot) +
                               ") that the shim does not know. Upgrade memwatch.");
    }
  }
}

// Starts counting. Safe to repeat, and makes no CUDA call unless CUDA is in use. Throws, with a
// message for the user, if the shim cannot go in; torch's allocator then stays in place.
void install() {
  if (shim != nullptr) return;
  caching::CUDAAllocator& current = *caching::get();
  if (current.name() != "native" || dynamic_cast<Pluggable*>(&current) != nullptr) {
    throw std::runtime_error("The job uses the '" + current.name() +
                             "' CUDA allocator, and memwatch works with torch's own only. "
                             "Remove that allocator to count CUDA memory.");
  }
  auto candidate = std::make_unique<Shim>(current);
  require_every_method_forwarded(*candidate);
  native = &current;
  add_backend(kBackend);
  if (native->initialized()) {
    late_start::start();
    candidate->observe_ooms();
    mode::decide();
  } else {
    counter::start();
    mode::wraps_deleters = true;
  }
  shim = candidate.release();
  // Not changeCurrentAllocator, which refuses once CUDA is in use. torch.accelerator looks the
  // allocator up in the second place, where releases differ in the priority that they give it.
  caching::allocator.store(shim);
  for (uint8_t priority = 0; c10::GetAllocator(c10::kCUDA) == native; ++priority) {
    c10::SetAllocator(c10::kCUDA, shim, priority);
  }
}

// Applies the settings that go beyond counting. Throws if it is too late for them.
void manage(std::optional<bool> no_caching, bool release_pools, bool inductor_may_hold_blocks) {
  if (!no_caching.value_or(false) && !release_pools) return mode::set_no_caching(no_caching);
  // Inductor raises on a block of its pool whose deleter is not the current raw_deleter().
  if (inductor_may_hold_blocks && pools::any_live_blocks() && !mode::wraps_deleters) {
    throw std::runtime_error(
        "torch.compile has recorded CUDA graphs already, so memwatch will count but will neither "
        "release pools nor turn caching off. Set MEMWATCH=1, or call memwatch.enable() sooner.");
  }
  mode::wraps_deleters = true;
  mode::set_no_caching(no_caching);
  if (release_pools) pools::start_releasing();
}

void stop_releasing_pools() { pools::flags.releasing = false; }

void capture_has_failed() try { pool_calls::capture_has_failed(); } catch (const std::exception&) {
  // The job must get torch's own error.
}

void use_cuda_clock() { device_clock = &kClock; }

spans::Place replay_begins(uint64_t graph) {
  const spans::Place place = spans::enter(kGraphReplay, Phase::kGraph);
  timing::replay_begins(graph);
  return place;
}

void replay_ends(spans::Place place) {
  timing::replay_ends();
  spans::leave(place);
}

MEMWATCH_EXPORT(count_cuda, install, Gil::kHeld);
MEMWATCH_EXPORT(manage_cuda, manage, Gil::kHeld);
MEMWATCH_EXPORT(stop_releasing_pools, stop_releasing_pools, Gil::kHeld);
// A graph is named by its id().
MEMWATCH_EXPORT(capture_is_ending, pool_calls::capture_is_ending, Gil::kReleased);
MEMWATCH_EXPORT(capture_has_failed, capture_has_failed, Gil::kReleased);
MEMWATCH_EXPORT(graph_is_going, pool_calls::graph_is_going, Gil::kHeld);
MEMWATCH_EXPORT(use_cuda_clock, use_cuda_clock, Gil::kHeld);
MEMWATCH_EXPORT(capture_has_begun, timing::capture_has_begun, Gil::kHeld);
MEMWATCH_EXPORT(forget_graph, timing::forget_graph, Gil::kHeld);
MEMWATCH_EXPORT(replay_begins, replay_begins, Gil::kHeld);
MEMWATCH_EXPORT(replay_ends, replay_ends, Gil::kHeld);

}  // namespace
}  // namespace memwatch::cuda
