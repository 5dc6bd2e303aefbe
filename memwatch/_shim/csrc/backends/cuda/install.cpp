#include "backends/cuda/install.h"

#include <stdexcept>

#include "backends/cuda/allocator/counting/counter.h"
#include "backends/cuda/allocator/counting/late_start.h"
#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/allocator/mode.h"
#include "backends/cuda/shim.h"
#include "torch/vtable.h"

namespace memwatch::cuda {
namespace {

Shim* shim = nullptr;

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

}  // namespace

void install() {
  if (shim != nullptr) return;
  caching::CUDAAllocator& current = *caching::get();
  if (current.name() != "native" || dynamic_cast<Pluggable*>(&current) != nullptr) {
    throw std::runtime_error("The job uses the '" + current.name() +
                             "' CUDA allocator, and memwatch works with torch's native one only. "
                             "Remove that allocator or backend setting to count CUDA memory.");
  }
  auto candidate = std::make_unique<Shim>(current);
  require_every_method_forwarded(*candidate);
  native = &current;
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

bool is_displaced() noexcept { return shim != nullptr && caching::get() != shim; }

}  // namespace memwatch::cuda
