// Turns backward nodes and optimizer steps into spans, through torch's RecordFunction callbacks.
#pragma once

namespace memwatch::spans {

// Safe to repeat. Throws, with a message for the user, if this torch cannot be followed.
void follow_autograd();

}  // namespace memwatch::spans
