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
  int64_t requested_bytes = 0;
  uint32_t place = 0;       // 0 is unknown
  bool is_excused = false;  // it is a compiler's or a workspace, and so no test's
};
inline thread_local Origin current;

inline std::atomic<bool> are_wanted{false};
inline std::atomic<bool> lines_are_wanted{false};

// Each is a path's start. A library's frames are passed over: always for the first, which is torch,
// and for the others unless they are an exception. A compiler's frame claims the allocation.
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
void note(size_t requested_bytes);

}  // namespace memwatch::origins
