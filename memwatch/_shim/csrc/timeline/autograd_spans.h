// Turns backward nodes and optimizer steps into spans, through torch's RecordFunction callbacks.
#pragma once

#include <cstdint>

namespace memwatch::autograd {

// Safe to repeat. Throws, with a message for the user, if this torch cannot be followed.
void start_following();

bool is_in_backward() noexcept;
uint64_t next_sequence_number() noexcept;
uint64_t thread_id() noexcept;

}  // namespace memwatch::autograd
