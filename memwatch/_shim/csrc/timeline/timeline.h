// Writes the open timelines, from a thread that needs neither the GIL nor CUDA.
#pragma once

#include <cstdint>

namespace memwatch::timeline {

// `seed` is random, and is the timeline's id. This one waits for the disk however long it takes, so
// it is not for the job's threads.
void start(const char* path, const char* title, int64_t max_bytes, uint64_t seed);
void set_title(uint64_t seed, const char* title);
// Returns whether anything had happened in it.
bool stop(uint64_t seed) noexcept;

// For what must not wait for the next turn. Call it outside every allocator lock.
void write_now() noexcept;

}  // namespace memwatch::timeline
