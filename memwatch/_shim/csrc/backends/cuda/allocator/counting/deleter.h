// The shim's one deleter, and the giving back of memory that has had to wait for a capture to end.
#pragma once

#include "backends/cuda/allocator/mode.h"
#include "base/rare_flag.h"

namespace memwatch::cuda::deleter {

// Frees any block. Inductor compares each block's deleter with raw_deleter(), so once the shim
// needs to see some blocks freed, all of them must carry this.
void free_block(void* block);

// Gives a block of the native allocator that deleter, if blocks are to carry it.
inline void attach_to(c10::DataPtr& block) noexcept {
  if (likely(mode::wraps_deleters.load(std::memory_order_relaxed) &&
             block.get_deleter() == mode::native_deleter)) {
    (void)block.compare_exchange_deleter(mode::native_deleter, free_block);
  }
}

void free_unused_workspaces();
// Finishes the frees and releases that have been waiting, if they can be made now.
void give_back_what_is_due() noexcept;

// A forked child cannot use CUDA, and may have inherited any of the shim's locks held.
inline RareFlag is_forked_child;

}  // namespace memwatch::cuda::deleter
