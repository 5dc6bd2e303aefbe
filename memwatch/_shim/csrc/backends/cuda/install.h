// Puts the shim between torch and its caching allocator.
#pragma once

#include <optional>

namespace memwatch::cuda {

// Starts counting. Safe to repeat, and makes no CUDA call unless CUDA is in use. Throws, with a
// message for the user, if the shim cannot go in; torch's allocator then stays in place.
void install();

// Applies the settings that go beyond counting. Throws if it is too late for them.
void manage(std::optional<bool> no_caching, bool release_pools, bool inductor_may_hold_blocks);

// True if the job has since put in an allocator of its own, so that the ledgers see nothing.
bool is_displaced() noexcept;

}  // namespace memwatch::cuda
