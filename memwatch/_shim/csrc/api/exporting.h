// What the library's exported functions share. memwatch/_shim has their only callers.
#pragma once

#include <exception>
#include <string>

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

inline Figures if_trustworthy([[maybe_unused]] int device, const Figures& figures) noexcept {
#ifdef MEMWATCH_CUDA
  if (device != kCpu && cuda::is_displaced()) return {};
#endif
  return figures;
}

}  // namespace memwatch
