// Counts in place of counter.h, where CUDA was in use before the shim went in.
//
// Older blocks are freed, and older storages resized, straight through the native allocator, so no
// Call says what a report is about. The allocator's trace does. It slows every allocation by a
// third and cannot be detached, so it is attached only once something needs it.
#pragma once

namespace memwatch::cuda::late_start {

// Call once. Throws, with a message for the user, if it cannot count.
void start();

// For a pool, or for charging blocks. It does nothing unless start() has been called.
void need_trace();

}  // namespace memwatch::cuda::late_start
