#include "allocator/profiling/site_finder.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <pthread.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "allocator/profiling/codes.h"
#include "allocator/profiling/module_tree.h"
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

uint64_t mixed(uint64_t hash, uint64_t value) noexcept {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

// A word holds a site, and above it the rest of its key.
constexpr uint64_t kKeyBits = ~uint64_t{UINT16_MAX};

// The forward site of each of the latest autograd nodes, by its thread and sequence number.
class NodeSites {
 public:
  void add(uint64_t thread, uint64_t number, SiteId site) noexcept {
    const uint64_t key = key_of(thread, number);
    words_[key % kKept] = key << 16 | site;
    __builtin_prefetch(&words_[(key + 16) % kKept], 1);
  }

  SiteId find(uint64_t thread, uint64_t number) const noexcept {
    const uint64_t key = key_of(thread, number), word = words_[key % kKept];
    __builtin_prefetch(&words_[(key - 16) % kKept]);
    return (word & kKeyBits) == key << 16 ? word : kNoSite;
  }

 private:
  static constexpr size_t kKept = 1 << 18;
  static uint64_t key_of(uint64_t thread, uint64_t number) { return mixed(0, thread) + number; }
  uint64_t words_[kKept];
};

// Zeros, which take no memory until they are written.
SiteCache cache;
NodeSites node_sites;

struct State {
  SpinLock<LockRank::kSites> lock;  // also guards the two above, and the tables of sites
  frames::Layout layout;
  Landmarks landmarks{};
  // Part of every key. It changes whenever an address comes to mean another code object or module.
  uint64_t generation = 1;
  Codes codes;
  ModuleTree modules;
  std::set<SiteId> optimizers_temporaries;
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
  const Request& request;
  bool is_in_backward = autograd::is_in_backward();
  bool has_grad_mode = c10::GradMode::is_enabled();
  bool is_captured = request.is_captured && request.is_captured();
  bool has_made_a_node = false;
  sites::TextId optimizer = 0;
  SiteId forward = kNoSite;
};

const Codes::Reader reader(state.layout);

// `visit` gets each frame, and its module or 0. In a backward pass, the frames that started the
// pass are left out, as they are on the threads that run a GPU's.
template <class Visit>
void walk(const Situation& situation, Visit visit) {
  if (state.layout.top < 0 || is_finalizing()) return;
  void* const thread_state = PyGILState_GetThisThreadState();
  if (thread_state == nullptr) return;
  const auto [calls, backward_call] = state.landmarks;
  const uintptr_t last = situation.is_in_backward ? backward_call : UINTPTR_MAX;
  size_t depth = 0;
  reader.walk(thread_state, [&, calls = calls](const frames::Frame& frame) {
    if (frame.code == last) return false;
    const bool is_call = frame.code != 0 && (frame.code == calls[0] || frame.code == calls[1]);
    visit(frame, is_call ? reader.first_local(frame) : 0);
    return ++depth < kMaxDepth;
  });
}

uint64_t key_of(const Situation& situation) noexcept {
  const Request& request = situation.request;
  uint64_t key = mixed(state.generation, reinterpret_cast<uintptr_t>(request.caller) << 8);
  key = mixed(key, uint64_t{situation.optimizer} << 32 | situation.forward << 3 |
                       situation.is_in_backward << 2 | situation.has_grad_mode << 1 |
                       situation.is_captured);
  if (situation.is_in_backward) key = mixed(key, request.bytes);  // which tells a gradient
  const uint64_t without_frames = key;
  bool has_module = false;
  walk(situation, [&](const frames::Frame& frame, uintptr_t module) {
    key = mixed(key, (frame.code << 17) + frame.instruction + (module << 5));
    // One with no parent goes by its class, and its address may come back as another's.
    if (module != 0 && !std::exchange(has_module, true)) key = mixed(key, reader.type_of(module));
  });
  const bool is_named_by_thread = key == without_frames && situation.forward == kNoSite;
  return is_named_by_thread ? mixed(key, threads::serial()) : key;
}

struct Frames {
  std::vector<sites::FrameId> ids;  // the innermost first
  std::string module;
  std::optional<Kind> kind;
  bool is_in_a_compiler = false;  // with none of the user's code in between
  bool ends_in_step = false;
};

Frames read_frames(const Situation& situation) {
  Frames found;
  bool has_users_frame = false, is_named = false;
  walk(situation, [&](const frames::Frame& frame, uintptr_t module) {
    if (!reader.has_code(frame)) return;
    Codes::Code& code = state.codes.code_of(reader, frame.code);
    if (code.is_hidden) return;
    if (found.ids.empty()) found.ends_in_step = code.is_named_step;
    found.ids.push_back(state.codes.frame_of(reader, frame, code));
    if (!found.kind && found.module.empty()) found.kind = code.kind;
    has_users_frame |= code.owner == Codes::kUser;
    found.is_in_a_compiler |= !has_users_frame && code.owner == Codes::kCompiler;
    if (module == 0 || is_named) return;
    found.module = state.modules.path_of(module, true);
    if (found.module.empty()) found.module = reader.name_of_type(reader.type_of(module));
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

SiteId make_site(const Situation& situation) {
  const Request& request = situation.request;
  state.generation += state.codes.trim();
  const Frames frames = read_frames(situation);
  const bool is_workspace = request.is_for_workspaces && request.is_for_workspaces(request.caller);
  sites::Site site{0,
                   sites::intern(std::string_view(frames.module).substr(0, 1000)),
                   0,
                   Kind::kOther,
                   frames.is_in_a_compiler || is_workspace,
                   static_cast<uint16_t>(mixed(0, reinterpret_cast<uintptr_t>(request.caller)))};
  const char* phase = "";
  if (situation.is_in_backward) {
    // Checkpointing turns gradients back on. A backward function or a hook runs without them.
    if (site.module != 0 || (situation.has_grad_mode && !frames.ids.empty())) {
      phase = "recompute", site.first_kind = Kind::kActivations;
    } else {
      const sites::Site& forward = sites::site_of(situation.forward);
      phase = "backward", site.stack = forward.stack, site.module = forward.module;
      site.first_kind =
          nodes::makes_a_gradient_of(request.bytes) ? Kind::kGradients : Kind::kTemporaries;
    }
  } else if (situation.optimizer != 0 && site.module == 0 &&
             (!situation.has_grad_mode || frames.ends_in_step)) {  // or it is in the step's closure
    phase = "optimizer", site.module = situation.optimizer, site.first_kind = Kind::kTemporaries;
  } else if (site.module != 0 || situation.has_made_a_node) {
    phase = "forward", site.first_kind = Kind::kActivations;
  }
  site.first_kind = is_workspace ? Kind::kOther : frames.kind.value_or(site.first_kind);
  try {
    site.phase = sites::intern(situation.is_captured ? "graph capture" : phase);
    for (auto id = frames.ids.rbegin(); id != frames.ids.rend(); ++id) {
      site.stack = sites::intern(sites::Stack{site.stack, *id});
    }
    if (site.stack == 0) site.stack = sites::intern(sites::Stack{0, frame_for_this_thread()});
    const SiteId id = sites::intern(site);
    const bool is_optimizers = site.module != 0 && site.module == situation.optimizer;
    if (is_optimizers && sites::kind_of(id) == Kind::kTemporaries) {
      state.optimizers_temporaries.insert(id);
    }
    return id;
  } catch (const sites::Full&) {
    return sites::other_of(site.first_kind);
  }
}

[[gnu::noinline]] void fill(SiteCache::Entry& entry, const Situation& situation) noexcept {
  SiteId site = sites::other_of(Kind::kOther);
  try {
    site = make_site(situation);
  } catch (const std::exception&) {
  }
  entry.site = site;
  const Kind kind = sites::site_of(site).first_kind;
  entry.scales =
      kind == Kind::kActivations || (kind == Kind::kTemporaries && situation.is_in_backward);
  entry.has_phase = site < sites::kFirstOfTheJob || sites::site_of(site).phase != 0;
}

}  // namespace

void start(const frames::Layout& layout, const std::string& prefixes) {
  std::lock_guard guard(state.lock);
  std::istringstream lines(prefixes);
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty()) state.codes.prefixes.emplace_back(line.substr(1), Codes::Owner(line[0]));
  }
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

[[gnu::hot]] Charge find(const Request& request, Context& context, bool& is_new) noexcept {
  Situation situation{request};
  situation.optimizer = context.optimizer;
  situation.has_made_a_node = context.new_nodes != 0;
  // The node that adds a gradient to its parameter has no number, and follows the one that made it.
  const auto node = situation.is_in_backward ? nodes::current() : nodes::Origin{};

  std::lock_guard guard(state.lock);
  if (node.has_number()) context.last_forward = node_sites.find(node.thread, node.number);
  if (node.exists) situation.forward = context.last_forward;
  const uint64_t key = key_of(situation);
  SiteCache::Entry* entry = cache.find(key, context.place_in_cache);
  is_new = entry == nullptr || (situation.has_made_a_node && !entry->has_phase);
  if (entry == nullptr) entry = &cache.add(key, context.place_in_cache);
  if (is_new) fill(*entry, situation);
  cache.prefetch_after(context.place_in_cache);
  const SiteId site = entry->site;
  // An operator makes its node and then its output. One with no output of its own, such as a view,
  // goes with the next that has one.
  for (uint64_t back = std::min<uint64_t>(context.new_nodes, 64); back > 0; --back) {
    node_sites.add(at::RecordFunction::currentThreadId(), context.next_node - back, site);
  }
  return {kNoAccount, site, false, bool(entry->scales)};
}

sites::TextId intern(std::string_view text) noexcept try {
  std::lock_guard guard(state.lock);
  return sites::intern(text.substr(0, 1000));
} catch (const std::exception&) {
  return 0;
}

void step_has_ended() noexcept {
  std::lock_guard guard(state.lock);
  auto& undecided = state.optimizers_temporaries;
  for_each_ledger([&](Ledger& ledger) {
    if (!undecided.empty() && ledger.is_used()) {
      ledger.with_composition([&](Composition& composition) {
        for (const SiteId site : undecided) {
          if (composition.holds_any(site)) sites::set_kind(site, Kind::kState);
        }
      });
    }
  });
  undecided.clear();
}

}  // namespace memwatch::site_finder
