// Sends spans, marks and counters to NVTX, in a domain named memwatch.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/events.h"

namespace memwatch::nvtx {

inline std::atomic<bool> is_on{false};

// Throws, with a message for the user, if the shim was built without NVTX's headers.
void start();

// A range of this thread's, which ends in order.
void push(Label label, Phase phase) noexcept;
void pop() noexcept;
// A range that any thread may end, at any time.
uint64_t begin(Label label, Phase phase) noexcept;
void end(uint64_t range) noexcept;

void mark(const char* text) noexcept;
// Call under the device's ledger lock.
void sample(int device, const Amounts& amounts, int64_t peak_bytes) noexcept;

}  // namespace memwatch::nvtx
