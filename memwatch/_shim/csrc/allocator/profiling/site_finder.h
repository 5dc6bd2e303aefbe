// Finds the site of the allocation that this thread is making. It never takes the GIL.
#pragma once

#include <c10/core/AutogradState.h>

#include <array>
#include <string>

#include "allocator/profiling/codes.h"
#include "allocator/profiling/module_tree.h"
#include "base/frames.h"
#include "core/sites.h"

namespace memwatch::site_finder {

// What a back end can add to a site. Most blocks need none of these calls.
struct Callbacks {
  bool (*is_for_workspaces)(const void* caller);
  bool (*is_captured)();     // asked only while a RareFlag is on
  void (*after_new_site)();  // with no lock held, if the site may not have been seen before
};

struct Request {
  int64_t bytes;
  const void* caller;
  const Callbacks* callbacks = nullptr;
};

// Code objects that the walk looks out for, which Python keeps alive.
struct Landmarks {
  static constexpr uintptr_t kNone = UINTPTR_MAX;  // not 0, which a frame with no code may have

  std::array<uintptr_t, 2> module_calls{kNone, kNone};  // whose first variable is the module
  uintptr_t backward_call = kNone;
  uintptr_t optimizer_step = kNone;
};

// Call these with the GIL. Without start(), a site has no frames.
void start(const frames::Layout& layout, Codes::Prefixes prefixes);
void set_landmarks(const Landmarks& landmarks) noexcept;
// Before Python frees the frames of its daemon threads, which may still be allocating.
void stop() noexcept;
void add_module(uintptr_t parent, uintptr_t child, std::string name);
void forget_module(uintptr_t module) noexcept;
ModuleTree::SpanName span_name_of(uintptr_t module);
// What an optimizer's closure allocates is not the optimizer's.
void note_closure(uintptr_t code) noexcept;
void note_wrapper(std::string_view file, int line) noexcept;

// A scope belongs to the thread that opens it, and any thread may close it.
void open_scope(uint64_t id, std::string name);
void close_scope(uint64_t id) noexcept;

// Where a thread is, besides its frames.
struct Context {
  // Asking torch for these at each allocation would cost as much as reading the frames.
  const c10::AutogradState* modes = nullptr;
  uint64_t autograd_thread = 0;
  bool may_run_backward = false;  // until it is set, only a miss in the cache asks

  sites::TextId optimizer = 0;  // the class of the one whose step it has entered last
  // The autograd nodes that it has made since it last allocated are those before `next_node`.
  uint64_t next_node = 0, new_nodes = 0;
  SiteId last_forward = kNoSite;  // of the last node that it allocated for in a backward pass
  uint16_t place_in_cache = 0, place_for_any_size = 0;
  sites::StackId model_call = 0;  // the stack up to the outermost module, at its newest site
  uint64_t first_node_of_model_call = 0;
};

SiteId find(const Request& request, Context& context) noexcept;

sites::TextId intern(std::string_view text) noexcept;
struct NamedFrame {
  std::string_view file, function;
  int32_t line;
  bool is_library;
};
// For a stack that was copied earlier, the innermost frame first.
SiteId site_of_stack(const std::vector<NamedFrame>& frames);
// The site that is the same but for its kind.
SiteId with_kind(SiteId site, sites::Kind kind);

// These settle the kinds of this thread's sites. Whatever a site still holds once its call has
// returned, and no graph can have saved, is kept: an optimizer's state, a model's cache or result.
void optimizer_has_returned() noexcept;
// No living autograd node has a number from `first_dead_node` on. Returns whether there are
// activations which only a graph could be keeping. Inside a model's call, it does nothing.
bool settle_activations(uint64_t first_dead_node) noexcept;

}  // namespace memwatch::site_finder
