// What each thread is in the middle of: module calls, backward nodes, optimizer steps and scopes.
// Each is a span of the timeline and of NVTX.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/labels.h"

namespace memwatch::spans {

// Whether a timeline or NVTX is on.
bool are_wanted() noexcept;

// Each gives a place, which leave() takes to end that span and any left open within it.
using Place = ptrdiff_t;
// Takes the module's address. A wrapper, such as DDP, and the module within it make one level.
Place enter_module(uintptr_t module) noexcept;
// Modules within a compiled region are not shown. With kNoModule, nor is the region itself.
Place enter_region(Label label) noexcept;
Place enter(Label label, Phase phase) noexcept;
void leave(Place place) noexcept;

// Returns whether this thread has just joined the backward pass, whose end must then be reported.
bool begin_node(const void* node, int pass, uint64_t forward_thread,
                int64_t sequence_number) noexcept;
// Does nothing for a node that was not begun.
void end_node(const void* node) noexcept;
void end_pass(int pass) noexcept;

// Scopes may overlap, and end on any thread. The caller gives each one an id of its own.
void open_scope(uint64_t id, Label label, Phase phase) noexcept;
void close_scope(uint64_t id) noexcept;

}  // namespace memwatch::spans
