// The little of autograd's engine that the shim calls.
#pragma once

#include <c10/core/AutogradState.h>

#include <functional>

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

// The forward of a custom Function, and so of compiled code, runs with both kinds of gradients off.
// no_grad() leaves forward gradients on.
inline bool is_recording() noexcept {
  const c10::AutogradState& modes = c10::AutogradState::get_tls_state();
  return modes.get_grad_mode() || !(modes.get_fw_grad_mode() || modes.get_inference_mode());
}

}  // namespace memwatch::autograd
