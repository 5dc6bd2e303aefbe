// What each thread is in the middle of: module calls, backward nodes, optimizer steps and scopes.
// That decides what its allocations are charged to, and gives the timeline its spans.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/labels.h"

namespace memwatch::spans {

// Whether anything wants them: the charges, a timeline or NVTX.
bool are_wanted() noexcept;

// Each gives a place, which leave() takes to end that span and any left open within it.
using Place = ptrdiff_t;
constexpr Place kNeedsLabel = -1;
// With kNoModule it begins nothing, and gives kNeedsLabel unless the call would not be shown.
// A wrapper, such as DDP, and the module within it make one level.
Place enter_module(Label label, bool is_wrapper) noexcept;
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

// These may overlap, and end on any thread. 0 is no scope.
uint64_t open_scope(Label label, Phase phase) noexcept;
void close_scope(uint64_t scope) noexcept;

}  // namespace memwatch::spans
