// What the library's exported functions share. memwatch/_shim has their only callers.
#pragma once

#include <algorithm>
#include <exception>
#include <string>
#include <vector>

#include "core/ledger.h"

#ifdef MEMWATCH_CUDA
#include "api/cuda/install.h"
#endif

#define MEMWATCH_EXPORT extern "C" __attribute__((visibility("default")))

namespace memwatch {

// Returns null, or a message that lasts until the thread's next call.
template <class Action>
const char* message_of_failure(Action action) noexcept {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

// Empty if it cannot be made. It lasts until the thread's next call.
template <class Make>
const char* lasting_text(Make make) noexcept {
  thread_local std::string text;
  text.clear();
  message_of_failure([&] { text = make(); });
  return text.c_str();
}

// Gives how many rows there are, and fills in as many as there is room for.
template <class Row, class Make>
int64_t copy_rows(Row* rows, int64_t room, Make make) noexcept {
  std::vector<Row> made;
  message_of_failure([&] { made = make(); });
  std::copy_n(made.begin(), std::min<int64_t>(room, made.size()), rows);
  return made.size();
}

inline Figures if_trustworthy([[maybe_unused]] int device, const Figures& figures) noexcept {
#ifdef MEMWATCH_CUDA
  if (device != kCpu && cuda::is_displaced()) return {};
#endif
  return figures;
}

}  // namespace memwatch
