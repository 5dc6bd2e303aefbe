// One line on stderr, from code that may not take the GIL.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>

#include "base/worker.h"

namespace memwatch {

// False if the process started without one. Descriptor 2 is then whichever file it opened first.
inline std::atomic<bool> has_stderr{true};
// Writes the warnings of a thread that has a descriptor table of its own, and so no stderr.
inline thread_local std::unique_ptr<Worker> warning_writer;

// Another thread writes it, since stderr may be a pipe that is full, or that would raise SIGPIPE.
inline void warn(const char* before, const char* cause, const char* after) noexcept try {
  const std::string first_line(cause, std::min<size_t>(std::strcspn(cause, "\n"), 400));
  const auto say = [line = "memwatch: " + (before + first_line) + after + "\n"] {
    // A stderr is inherited. What is not is a file that the job opened after closing its stderr.
    if (!has_stderr || fcntl(STDERR_FILENO, F_GETFD) != 0) return;
    // Not through stdio, whose lock another thread may hold.
    [[maybe_unused]] const auto written = write(STDERR_FILENO, line.data(), line.size());
  };
  if (warning_writer) return warning_writer->post(say).wait();
  Worker().run(say);
} catch (const std::exception&) {
}

}  // namespace memwatch
