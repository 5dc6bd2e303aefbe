// Counts what torch's CPU allocator hands out.
#pragma once

namespace memwatch::cpu {

// Safe to repeat. Throws, with a message for the user, if it cannot count.
void start_counting();

}  // namespace memwatch::cpu
