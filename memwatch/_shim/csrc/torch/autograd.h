// The little of autograd's engine that the shim calls.
#pragma once

#include <functional>

namespace memwatch::autograd {

// These are declared by their symbols, because their header would double the time of the build.
// They are weak, so that a torch without them loses its spans and nothing else.
#define MEMWATCH_IMPORT(name) asm(name) __attribute__((weak, visibility("default")))
// A graph task is one backward pass. Outside one, its id is negative.
int current_task() MEMWATCH_IMPORT("_ZN5torch8autograd25get_current_graph_task_idEv");
void* default_engine() MEMWATCH_IMPORT("_ZN5torch8autograd6Engine18get_default_engineEv");
void queue_callback(void* engine, std::function<void()> callback)
    MEMWATCH_IMPORT("_ZN5torch8autograd6Engine14queue_callbackESt8functionIFvvEE");

inline bool is_in_backward() noexcept { return &current_task && current_task() >= 0; }

}  // namespace memwatch::autograd
