#include "allocator/profiling/site_finder.h"

#include <pthread.h>

#include <algorithm>

#include "allocator/profiling/node_table.h"
#include "allocator/profiling/site_cache.h"
#include "base/fork.h"
#include "base/threads.h"
#include "core/ledger.h"
#include "torch/autograd.h"
#include "torch/nodes.h"

namespace memwatch::site_finder {
namespace {

using sites::Kind;

constexpr size_t kMaxDepth = 256;
// A job may give each step's scope a name of its own.
constexpr size_t kMaxSitesInScopes = 8192;

constexpr uint64_t kOddNumber = 0x9e3779b97f4a7c15;

uint64_t mixed(uint64_t hash, uint64_t value) noexcept {
  hash = (hash ^ value) * kOddNumber;
  return hash ^ hash >> 32;
}

struct Scope {
  uint64_t id;
  uint32_t thread;
  size_t calls_outside;  // of modules and optimizers
  std::string name;
};

// A new site whose kind depends on whether a block outlives the call that made the block.
struct Unsettled {
  SiteId site;
  uint32_t thread;
  uint64_t first_node = UINT64_MAX;  // no older autograd node can have saved a block
};

// Zeros, which take no memory until they are written.
SiteCache cache;
// For backward passes, by whether a block is a gradient. The cache above goes by its size, which is
// quicker to know, and so misses whenever a shape is new.
SiteCache cache_for_any_size;

struct State {
  SpinLock<LockRank::kSites> lock;  // also guards the caches, and the tables of sites
  frames::Layout layout;
  Landmarks landmarks;
  // Part of every key. It changes whenever an address comes to mean another code object or module.
  uint64_t generation = 1;
  Codes codes;
  ModuleTree modules;
  std::vector<Scope> scopes;
  size_t sites_in_scopes = 0;
  std::vector<Unsettled> in_optimizers, in_forwards;
  void (*free_code)(PythonObject*) = nullptr;
};
State& state = *new State;

const ForkHandler fork_handler(
    LockRank::kSites, [] { state.lock.lock(); }, [](bool) { state.lock.unlock(); });

// An allocation cannot keep a code object alive, since that needs the GIL.
void free_code(PythonObject* code) {
  {
    std::lock_guard guard(state.lock);
    state.generation += state.codes.forget(reinterpret_cast<uintptr_t>(code));
  }
  state.free_code(code);
}

// All that decides a site, but for the frames.
struct Situation {
  bool is_in_backward = false;
  bool has_grad_mode = false;
  bool is_captured = false;
  bool has_made_a_node = false;
  sites::TextId optimizer = 0;
  SiteId forward = kNoSite;
  const Scope* scope = nullptr;  // this thread's innermost
};

[[gnu::noinline]] const Scope* innermost_scope() noexcept {
  const auto is_own = [](const Scope& scope) { return scope.thread == threads::serial(); };
  const auto found = std::find_if(state.scopes.rbegin(), state.scopes.rend(), is_own);
  return found == state.scopes.rend() ? nullptr : &*found;
}

Situation situation_of(const Request& request, Context& context) noexcept {
  Situation situation;
  situation.has_grad_mode = context.modes->get_grad_mode();
  situation.is_captured = RareFlag::any() && request.callbacks && request.callbacks->is_captured();
  situation.has_made_a_node = context.new_nodes != 0;
  situation.optimizer = context.optimizer;
  if (context.may_run_backward) {
    const nodes::Origin node = nodes::current();
    situation.is_in_backward = likely(node.exists) || autograd::is_in_backward();
    // The node that adds a gradient to a parameter has no number, and follows the one that made it.
    if (likely(node.has_number())) {
      context.last_forward = node_table.find(node.thread, node.number).site;
    }
    if (likely(node.exists)) situation.forward = context.last_forward;
  }
  if (unlikely(!state.scopes.empty()) && !situation.is_in_backward) {
    situation.scope = innermost_scope();
  }
  return situation;
}

const Codes::Reader reader(state.layout);

// `visit` gets each frame, and its module or 0. In a backward pass, the frames that started the
// pass are left out, as they are on the threads that run a GPU's.
template <class Visit>
void walk(bool is_in_backward, Visit visit) {
  if (unlikely(state.layout.top < 0) || unlikely(is_finalizing())) return;
  void* const thread_state = PyGILState_GetThisThreadState();
  if (unlikely(thread_state == nullptr)) return;
  const auto calls = state.landmarks.module_calls;
  const uintptr_t last = is_in_backward ? state.landmarks.backward_call : Landmarks::kNone;
  size_t depth = 0;
  reader.walk(thread_state, [&](const frames::Frame& frame) {
    if (unlikely(frame.code == last)) return false;
    // With no branch, which the CPU could not predict. Every frame has room for one variable.
    const bool is_call = (frame.code == calls[0]) | (frame.code == calls[1]);
    visit(frame, reader.first_local(frame) & -uintptr_t{is_call});
    return ++depth < kMaxDepth;
  });
}

// A scope counts unless a module has been called within it.
[[gnu::noinline]] uint64_t with_scope(uint64_t key, const Scope& scope) noexcept {
  size_t modules = 0;
  walk(false, [&](const frames::Frame&, uintptr_t module) { modules += module != 0; });
  return modules <= scope.calls_outside ? mixed(key, std::hash<std::string>()(scope.name)) : key;
}

uint64_t key_of(const Request& request, const Situation& situation) noexcept {
  uint64_t key = mixed(state.generation, reinterpret_cast<uintptr_t>(request.caller) << 8);
  key = mixed(key, uint64_t{situation.optimizer} << 32 | situation.forward << 3 |
                       situation.is_in_backward << 2 | situation.has_grad_mode << 1 |
                       situation.is_captured);
  const uint64_t without_frames = key;
  uintptr_t innermost_module = 0;
  walk(situation.is_in_backward, [&](const frames::Frame& frame, uintptr_t module) {
    key = (key + (frame.code << 17) + frame.instruction + (module << 5)) * kOddNumber;
    innermost_module |= module & -uintptr_t{innermost_module == 0};
  });
  // One with no parent goes by its class, and its address may come back as another's.
  if (likely(innermost_module != 0)) key = mixed(key, reader.type_of(innermost_module));
  if (unlikely(situation.scope != nullptr)) key = with_scope(key, *situation.scope);
  const bool is_named_by_thread = key == without_frames && situation.forward == kNoSite;
  return unlikely(is_named_by_thread) ? mixed(key, threads::serial()) : key;
}

struct Frames {
  std::vector<sites::FrameId> ids;  // the innermost first
  size_t in_the_model = 0;          // how many of those lie within the outermost module's call
  size_t calls = 0;                 // of modules and optimizers
  std::string module;
  std::optional<Kind> kind;
  bool is_in_a_compiler = false;  // with none of the user's code in between
  bool is_in_a_step = false;      // an optimizer's, and not in its closure
};

Frames read_frames(bool is_in_backward) {
  Frames found;
  bool has_users_frame = false, is_named = false, is_in_a_closure = false;
  walk(is_in_backward, [&](const frames::Frame& frame, uintptr_t module) {
    if (!reader.has_code(frame)) return;
    if (frame.code == state.landmarks.optimizer_step) {
      if (is_in_a_closure) return;
      found.is_in_a_step = true;
      ++found.calls;
      return;
    }
    Codes::Code& code = state.codes.code_of(reader, frame.code);
    if (code.is_hidden) return;
    is_in_a_closure |= code.is_closure;
    found.ids.push_back(state.codes.frame_of(reader, frame, code));
    if (!found.kind && found.module.empty()) found.kind = code.kind;
    has_users_frame |= code.owner == Codes::kUser;
    found.is_in_a_compiler |= !has_users_frame && code.owner == Codes::kCompiler;
    if (module == 0) return;
    found.in_the_model = found.ids.size();
    ++found.calls;
    if (is_named) return;
    found.module = state.modules.name_of(module, true);
    is_named = found.module.rfind("GraphModule", 0) != 0;  // which stands for the module round it
  });
  return found;
}

sites::FrameId frame_for_this_thread() {
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof name);
  std::replace_if(name, name + std::strlen(name), [](char c) { return c & 0x80; }, '?');
  const std::string text = std::string("(no Python, thread ") + name + ")";
  return sites::intern(sites::Frame{0, sites::intern(text), 0, true});
}

bool holds_any_from_this_step(SiteId site) noexcept {
  bool holds_any = false;
  for_each_used_ledger([&](Ledger& ledger) {
    holds_any |= ledger.with_composition(
        [&](Composition& composition) { return composition.holds_any_from_this_step(site); });
  });
  return holds_any;
}

// Gives `kind` to those of this thread's sites that hold a block which no living node can have
// saved, and takes them off the list.
void settle(std::vector<Unsettled>& unsettled, Kind kind, uint64_t first_dead_node) noexcept {
  const auto is_settled = [&](const Unsettled& each) {
    const bool is_due = each.thread == threads::serial() && each.first_node >= first_dead_node;
    if (!is_due || !holds_any_from_this_step(each.site)) return false;
    sites::note_kept(each.site, kind);
    return true;
  };
  unsettled.erase(std::remove_if(unsettled.begin(), unsettled.end(), is_settled), unsettled.end());
}

// Fills in all of a site but its own frames and its scope.
sites::Site classify(const Request& request, const Situation& situation, const Frames& frames) {
  sites::Site site;
  site.module = sites::intern(std::string_view(frames.module).substr(0, 1000));
  site.caller = static_cast<uint32_t>(mixed(0, reinterpret_cast<uintptr_t>(request.caller)));
  std::optional<Kind> kind_if_kept;
  // Checkpointing turns gradients back on. A backward function or a hook runs without them.
  const bool is_like_a_forward =
      site.module != 0 || (situation.has_grad_mode && !frames.ids.empty());
  if (situation.is_in_backward && is_like_a_forward) {
    site.phase = Phase::kRecompute;
    site.first_kind = Kind::kActivations;
  } else if (situation.is_in_backward) {
    site.phase = Phase::kBackward;
    site.stack = sites::site_of(situation.forward).stack;
    site.module = sites::site_of(situation.forward).module;
    site.first_kind =
        nodes::makes_a_gradient_of(request.bytes) ? Kind::kGradients : Kind::kTemporaries;
  } else if (frames.is_in_a_step && site.module == 0) {
    site.phase = Phase::kOptimizer;
    site.module = situation.optimizer;
    site.first_kind = Kind::kTemporaries;
    kind_if_kept = Kind::kState;
  } else if (site.module != 0 || situation.has_made_a_node) {
    site.phase = Phase::kForward;
    site.first_kind = Kind::kActivations;
    if (!autograd::is_recording()) kind_if_kept = Kind::kOther;
  }
  const bool is_workspace =
      request.callbacks && request.callbacks->is_for_workspaces(request.caller);
  if (const auto known = is_workspace ? Kind::kWorkspace : frames.kind) {
    site.first_kind = *known;
    kind_if_kept.reset();
  }
  site.kind_if_kept = kind_if_kept.value_or(site.first_kind);
  site.is_ignored = frames.is_in_a_compiler || is_workspace;
  if (situation.is_captured) site.phase = Phase::kCapture;
  return site;
}

// Gradients are on, yet the model's call has made no node so far.
bool is_frozen(const Situation& situation, const Context& context) noexcept {
  return situation.has_grad_mode && context.next_node == context.first_node_of_model_call;
}

// No older node than this one can save the block that a forward is allocating.
uint64_t first_node_to_save(const Situation& situation, const Context& context) noexcept {
  if (!autograd::is_recording()) return UINT64_MAX;
  if (is_frozen(situation, context)) return context.next_node;
  return std::min(context.first_node_of_model_call, context.next_node - 1);
}

SiteId make_site(const Request& request, const Situation& situation, Context& context) {
  state.generation += state.codes.trim();
  const Frames frames = read_frames(situation.is_in_backward);
  sites::Site site = classify(request, situation, frames);
  // With no frames, nothing in a key would show that a backward pass has begun.
  context.may_run_backward |= frames.ids.empty();
  try {
    sites::StackId model_call = 0;
    for (size_t left = frames.ids.size(); left > 0; --left) {
      site.stack = sites::intern(sites::Stack{site.stack, frames.ids[left - 1]});
      if (left == frames.in_the_model) model_call = site.stack;
    }
    if (site.stack == 0) site.stack = sites::intern(sites::Stack{0, frame_for_this_thread()});
    const bool is_another_call = std::exchange(context.model_call, model_call) != model_call;
    if (is_another_call) settle(state.in_forwards, Kind::kOther, context.next_node);
    if (is_another_call || model_call == 0) {
      context.first_node_of_model_call = context.next_node - context.new_nodes;
    }
    const bool is_a_forwards = site.first_kind == Kind::kActivations && !situation.is_in_backward;
    if (is_a_forwards && is_frozen(situation, context)) site.kind_if_kept = Kind::kOther;

    if (situation.scope != nullptr && frames.calls <= situation.scope->calls_outside) {
      const bool has_room = state.sites_in_scopes < kMaxSitesInScopes;
      site.scope = sites::intern(has_room ? situation.scope->name : "(other)");
    }
    const size_t sites_before = sites::count();
    const SiteId id = sites::intern(site);
    if (sites::count() == sites_before) return id;
    if (site.scope != 0) ++state.sites_in_scopes;
    if (site.kind_if_kept == Kind::kState) state.in_optimizers.push_back({id, threads::serial()});
    if (is_a_forwards) {
      state.in_forwards.push_back({id, threads::serial(), first_node_to_save(situation, context)});
    }
    return id;
  } catch (const sites::Full&) {
    return sites::other_of(site.first_kind);
  }
}

// An operator is known to be recorded only once it has been seen to make a node.
bool answers(const SiteCache::Entry* entry, const Situation& situation) noexcept {
  return entry != nullptr && (entry->answers_for_a_node | !situation.has_made_a_node);
}

uint64_t with_size(uint64_t key, const Request& request, const Situation& situation) noexcept {
  return mixed(key, situation.is_in_backward ? request.bytes : 0);
}

SiteCache::Entry make_entry(const Request& request, const Situation& situation,
                            Context& context) noexcept {
  SiteId site = sites::other_of(Kind::kOther);
  try {
    site = make_site(request, situation, context);
  } catch (const std::exception&) {
  }
  const sites::Site& made = sites::site_of(site);
  const bool may_be_unrecorded = site >= sites::kFirstOfTheJob && !situation.has_made_a_node &&
                                 made.kind_if_kept == Kind::kOther;
  return {0, !may_be_unrecorded, site};
}

[[gnu::noinline]] SiteId find_after_a_miss(Request request, Context& context,
                                           bool& is_new) noexcept {
  if (!context.may_run_backward) context.may_run_backward = autograd::is_in_backward();
  const Situation situation = situation_of(request, context);
  const uint64_t key = key_of(request, situation);
  const auto make = [&] {
    is_new = true;
    return make_entry(request, situation, context);
  };
  SiteCache::Entry found;
  if (situation.is_in_backward) {
    const uint64_t own_key = mixed(key, nodes::makes_a_gradient_of(request.bytes));
    uint16_t& place = context.place_for_any_size;
    const SiteCache::Entry* const known = cache_for_any_size.find(own_key, place);
    found = known ? *known : cache_for_any_size.set(own_key, make(), place);
  } else {
    found = make();
  }
  return cache.set(with_size(key, request, situation), found, context.place_in_cache).site;
}

}  // namespace

void start(const frames::Layout& layout, Codes::Prefixes prefixes) {
  std::lock_guard guard(state.lock);
  state.codes.prefixes = std::move(prefixes);
  if (state.free_code == nullptr) state.free_code = std::exchange(PyCode_Type.free, free_code);
  state.layout = layout;
  ++state.generation;
}

void set_landmarks(const Landmarks& landmarks) noexcept {
  std::lock_guard guard(state.lock);
  state.landmarks = landmarks;
  ++state.generation;
}

void stop() noexcept {
  std::lock_guard guard(state.lock);
  state.layout.top = -1;
}

void add_module(uintptr_t parent, uintptr_t child, std::string name) {
  std::lock_guard guard(state.lock);
  state.generation += state.modules.add(parent, child, std::move(name));
}

void forget_module(uintptr_t module) noexcept {
  std::lock_guard guard(state.lock);
  state.generation += state.modules.forget(module);
}

ModuleTree::SpanName span_name_of(uintptr_t module) {
  std::lock_guard guard(state.lock);
  return state.modules.span_name_of(module);
}

void note_closure(uintptr_t code) noexcept try {
  std::lock_guard guard(state.lock);
  if (state.layout.top < 0) return;
  if (!std::exchange(state.codes.code_of(reader, code).is_closure, true)) ++state.generation;
} catch (const std::exception&) {
}

void note_wrapper(std::string_view file, int line) noexcept {
  std::lock_guard guard(state.lock);
  sites::note_wrapper(file, line);
}

void open_scope(uint64_t id, std::string name) {
  std::lock_guard guard(state.lock);
  state.scopes.push_back({id, threads::serial(), read_frames(false).calls, std::move(name)});
}

void close_scope(uint64_t id) noexcept {
  std::lock_guard guard(state.lock);
  const auto is_closing = [id](const Scope& scope) { return scope.id == id; };
  auto& open = state.scopes;
  open.erase(std::remove_if(open.begin(), open.end(), is_closing), open.end());
}

[[gnu::hot, gnu::flatten, gnu::noinline]] SiteId find(const Request& request,
                                                      Context& context) noexcept {
  std::unique_lock guard(state.lock);
  bool is_new = false;
  const Situation situation = situation_of(request, context);
  const uint64_t key = with_size(key_of(request, situation), request, situation);
  const SiteCache::Entry* const entry = cache.find(key, context.place_in_cache);
  const SiteId site =
      likely(answers(entry, situation)) ? entry->site : find_after_a_miss(request, context, is_new);
  cache.prefetch_after(context.place_in_cache);
  // An operator makes its node and then its output. One with no output of its own, such as a view,
  // goes with the next that has one.
  if (situation.has_made_a_node) {
    node_table.note(context.autograd_thread, context.next_node,
                    std::min<uint64_t>(context.new_nodes, 64),
                    [site](NodeTable::Origin& origin) { origin.site = site; });
  }
  guard.unlock();
  if (unlikely(is_new) && request.callbacks) request.callbacks->after_new_site();
  return site;
}

sites::TextId intern(std::string_view text) noexcept try {
  std::lock_guard guard(state.lock);
  return sites::intern(text.substr(0, 1000));
} catch (const std::exception&) {
  return 0;
}

SiteId site_of_stack(const std::vector<NamedFrame>& frames) try {
  std::lock_guard guard(state.lock);
  sites::Site site;
  for (auto named = frames.rbegin(); named != frames.rend(); ++named) {
    const sites::Frame frame{sites::intern(named->file), sites::intern(named->function),
                             named->line, named->is_library};
    site.stack = sites::intern(sites::Stack{site.stack, sites::intern(frame)});
  }
  return sites::intern(site);
} catch (const sites::Full&) {
  return sites::other_of(Kind::kOther);
}

SiteId with_kind(SiteId id, Kind kind) try {
  std::lock_guard guard(state.lock);
  sites::Site site = sites::site_of(id);
  site.first_kind = site.kind_if_kept = kind;
  return sites::intern(site);
} catch (const sites::Full&) {
  return sites::other_of(kind);
}

void optimizer_has_returned() noexcept {
  std::lock_guard guard(state.lock);
  auto& unsettled = state.in_optimizers;
  settle(unsettled, Kind::kState, 0);
  // The rest are temporaries, which need not be asked again at every step.
  const auto is_own = [](const Unsettled& each) { return each.thread == threads::serial(); };
  unsettled.erase(std::remove_if(unsettled.begin(), unsettled.end(), is_own), unsettled.end());
}

bool settle_activations(uint64_t first_dead_node) noexcept try {
  std::lock_guard guard(state.lock);
  if (read_frames(false).in_the_model != 0) return false;
  settle(state.in_forwards, Kind::kOther, first_dead_node);
  return std::any_of(state.in_forwards.begin(), state.in_forwards.end(), [](const Unsettled& each) {
    return each.thread == threads::serial() && sites::kind_of(each.site) == Kind::kActivations &&
           holds_any_from_this_step(each.site);
  });
} catch (const std::exception&) {
  return false;
}

}  // namespace memwatch::site_finder
