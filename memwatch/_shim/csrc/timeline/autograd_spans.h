// Turns backward nodes into spans, through torch's RecordFunction callbacks.
#pragma once

namespace memwatch::spans {

// Call it once. Throws, with a message for the user, if this torch cannot be followed.
void follow_autograd();

}  // namespace memwatch::spans
