// Whether allocations go through torch's cache or straight to the driver.
//
// torch's own uncached path counts nothing and cannot be captured, so the shim takes over both ways
// into it: the variable and enable(false). The native allocator then always caches.
#pragma once

#include <atomic>
#include <optional>

#include "backends/cuda/torch/native.h"
#include "base/branches.h"

namespace memwatch::cuda::mode {

enum class Mode { kUndecided, kCached, kDirect };
extern std::atomic<Mode> current;
Mode decide();

// torch reads its variable at the first allocation, so a job may set it after `import torch`.
inline bool is_direct() {
  const Mode known = current.load(std::memory_order_acquire);
  return unlikely(known != Mode::kCached) && (known == Mode::kDirect || decide() == Mode::kDirect);
}

// The deleter of the native allocator's blocks. Valid once is_direct() has been called.
extern c10::DeleterFnPtr native_deleter;

// Whether blocks carry the shim's deleter. Once true, it stays so.
extern std::atomic<bool> wraps_deleters;

// Whether torch had been allocating on its uncached path before the shim took over.
bool was_uncached();

// MEMWATCH_NO_CACHING, which outranks torch's variable.
void set_no_caching(std::optional<bool> value);

// torch.cuda.caching_allocator_enable(). The variables do not show here, or Inductor would give up
// its graphs.
void set_enabled(bool value);
bool is_enabled();

}  // namespace memwatch::cuda::mode
