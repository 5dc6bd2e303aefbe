// Finds the site of the allocation that this thread is making. It never takes the GIL.
#pragma once

#include <array>
#include <string>

#include "base/frames.h"
#include "core/sites.h"

namespace memwatch::site_finder {

struct Request {
  int64_t bytes;
  const void* caller;
  // Most blocks need no answer to these. Null is no.
  bool (*is_for_workspaces)(const void* caller) = nullptr;
  bool (*is_captured)() = nullptr;
};

// Code objects that the walk looks out for, which Python keeps alive.
struct Landmarks {
  std::array<uintptr_t, 2> module_calls;  // whose first variable is the module
  uintptr_t backward_call;
};

// Call these with the GIL. Without start(), a site has no frames. Each line of `prefixes` is a
// Codes::Owner and then the start of a path.
void start(const frames::Layout& layout, const std::string& prefixes);
void set_landmarks(const Landmarks& landmarks) noexcept;
// Before Python frees the frames of its daemon threads, which may still be allocating.
void stop() noexcept;
void add_module(uintptr_t parent, uintptr_t child, std::string name);
void forget_module(uintptr_t module) noexcept;

// Where a thread is, besides its frames.
struct Context {
  sites::TextId optimizer = 0;  // whose step it is in
  // The autograd nodes that it has made since it last allocated are those before `next_node`.
  uint64_t next_node = 0, new_nodes = 0;
  SiteId last_forward = kNoSite;  // of the last node that it allocated for in a backward pass
  uint16_t place_in_cache = 0;
};

// Sets `is_new` if it may not have been seen before.
Charge find(const Request& request, Context& context, bool& is_new) noexcept;

sites::TextId intern(std::string_view text) noexcept;
// What an optimizer's site still holds when a step ends is state, and not a temporary.
void step_has_ended() noexcept;

}  // namespace memwatch::site_finder
