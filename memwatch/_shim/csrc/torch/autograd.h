// The little of autograd's engine that the shim calls.
#pragma once

#include <functional>
#include <string_view>

namespace memwatch::autograd {

// These are declared by their symbols, because the engine's header would slow the build.
// They are weak, so that a torch without them loses its spans and nothing else.
#define MEMWATCH_IMPORT(name) asm(name) __attribute__((weak, visibility("default")))
// A graph task is one backward pass. Outside one, its id is negative.
int current_task() MEMWATCH_IMPORT("_ZN5torch8autograd25get_current_graph_task_idEv");
void* default_engine() MEMWATCH_IMPORT("_ZN5torch8autograd6Engine18get_default_engineEv");
void queue_callback(void* engine, std::function<void()> callback)
    MEMWATCH_IMPORT("_ZN5torch8autograd6Engine14queue_callbackESt8functionIFvvEE");

inline bool is_in_backward() noexcept { return &current_task && current_task() >= 0; }

// Every optimizer's step runs in a range named like "Optimizer.step#AdamW.step". Empty for others.
inline std::string_view optimizer_in(std::string_view range) noexcept {
  constexpr std::string_view kPrefix = "Optimizer.step#";
  if (range.substr(0, kPrefix.size()) != kPrefix) return {};
  return range.substr(kPrefix.size(), range.rfind('.') - kPrefix.size());
}

}  // namespace memwatch::autograd
