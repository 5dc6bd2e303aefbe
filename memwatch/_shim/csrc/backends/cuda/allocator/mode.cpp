#include "backends/cuda/allocator/mode.h"

#include <c10/cuda/CUDAFunctions.h>

#include <cstdlib>
#include <mutex>
#include <string_view>
#include <vector>

#include "base/warning.h"
#include "core/ledger.h"

namespace memwatch::cuda::mode {

std::atomic<Mode> current{Mode::kUndecided};
std::atomic<bool> wraps_deleters{false};
c10::DeleterFnPtr native_deleter = nullptr;

namespace {

struct State {
  Mutex<LockRank::kCachingMode> mutex;
  std::optional<bool> our_variable;
  bool torchs_variable = false;
  bool enabled = true;
};
State& state = *new State;
RareFlag native_is_stuck_uncached, native_was_disabled;

// The native allocator reads its variables once, into a static, when first asked anything that
// depends on them. They are put back at once for child processes. Replacing a value moves nothing
// in `environ`, so other threads can go on reading it.
void make_native_cache() {
  std::vector<const char*> set;
  for (const char* name : {"PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"}) {
    const char* const value = std::getenv(name);
    if (value != nullptr && std::string_view(value) == "1") set.push_back(name);
  }
  state.torchs_variable = !set.empty();
  for (const char* name : set) setenv(name, "0", 1);
  native_was_disabled = !native->isEnabled();
  native->enable(true);
  native_deleter = native->raw_deleter();
  for (const char* name : set) setenv(name, "1", 1);
}

bool native_holds_memory() {
  for (int device = 0; device < kMaxDevices; ++device) {
    if (ledger_of(device).read(kLifetimeWindow).peak_reserved_bytes > 0) return true;
  }
  return false;
}

// If it has read the variable already, disabling it changes nothing.
bool native_refuses_to_cache() {
  if (native_holds_memory()) return false;  // and other threads may be allocating from it
  native->enable(false);
  const bool same = native->raw_deleter() == native_deleter;
  native->enable(true);
  return same;
}

void take_over() {
  make_native_cache();
  state.enabled = !native_was_disabled;
  native_is_stuck_uncached = native_refuses_to_cache();
  if (native_is_stuck_uncached) {
    warn("torch turned caching off before memwatch started, so older tensors are not counted and ",
         "graphs cannot be captured. ", "Set MEMWATCH=1, or call memwatch.enable() sooner.");
  }
}

Mode update() {
  const bool direct = native_is_stuck_uncached || !state.enabled ||
                      state.our_variable.value_or(state.torchs_variable);
  if (direct) wraps_deleters = true;
  caching_is_off = direct;
  return current = direct ? Mode::kDirect : Mode::kCached;
}

}  // namespace

[[gnu::noinline]] Mode decide() {
  std::lock_guard guard(state.mutex);
  if (current == Mode::kUndecided) take_over();
  return update();
}

bool was_uncached() { return native_is_stuck_uncached || native_was_disabled; }

void set_no_caching(std::optional<bool> value) {
  std::lock_guard guard(state.mutex);
  state.our_variable = value;
  if (current != Mode::kUndecided) update();
}

void set_enabled(bool value) {
  decide();
  std::lock_guard guard(state.mutex);
  state.enabled = value;
  update();
}

bool is_enabled() {
  decide();
  std::lock_guard guard(state.mutex);
  return state.enabled;
}

}  // namespace memwatch::cuda::mode
