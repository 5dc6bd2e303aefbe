// While a test is measured, notes which line of Python asks for each allocation.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "base/python.h"

namespace memwatch::origins {

// The allocation that this thread is making.
struct Origin {
  uint32_t place = 0;       // 0 is unknown
  bool is_ignored = false;  // it is a compiler's or a workspace, and so no test's
};
inline thread_local Origin current;

inline std::atomic<bool> lines_are_wanted{false};

// Prefixes of file names. An allocation's line is its innermost frame outside the libraries. The
// first library is torch, and `exceptions` are folders within the others that count as the user's.
// An allocation made under a frame of one of the `compilers` is ignored.
struct Paths {
  std::vector<std::string> libraries, exceptions, compilers;
};

// Offsets in Python's thread state and frames, as in memwatch/_shim/inspecting.py.
struct FrameLayout {
  int64_t top = -1, top_within, previous, code, instruction;
};

// Call these with the GIL.
void prepare(Paths paths, const FrameLayout& frames);
const std::string& text_of(uint32_t place);

// Sets lines_are_wanted, unless the thread that reads them cannot be started.
void want_lines() noexcept;

// Call outside every allocator lock, just before allocating. It may wait a second for the GIL.
void note();

}  // namespace memwatch::origins
