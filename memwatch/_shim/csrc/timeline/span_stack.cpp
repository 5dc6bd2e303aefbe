#include "timeline/span_stack.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "allocator/profiling/node_table.h"
#include "allocator/profiling/site_finder.h"
#include "base/fork.h"
#include "timeline/span.h"

namespace memwatch::spans {
namespace {

using events::Track;

constexpr int kNoPass = -1;

// A module's call in which an autograd node was made. The table of nodes has its serial.
struct Call {
  uint32_t serial = 0, parent = 0;  // 0 is no call
  Label label = kNoModule;
  bool is_wrapped = false, is_wrapper = false;
};

// The latest calls, of all threads.
class Calls {
 public:
  uint32_t add(Call call) noexcept {
    std::lock_guard guard(lock_);
    call.serial = ++last_serial_;
    calls_[call.serial % kKept] = call;
    return call.serial;
  }

  // The call and those round it, the outermost first.
  void find(uint32_t serial, std::vector<Call>& chain) {
    std::lock_guard guard(lock_);
    for (; serial != 0 && calls_[serial % kKept].serial == serial; serial = chain.back().parent) {
      chain.push_back(calls_[serial % kKept]);
    }
    std::reverse(chain.begin(), chain.end());
  }

  void unlock_after_fork() noexcept { new (&lock_) decltype(lock_); }

 private:
  static constexpr uint32_t kKept = 1 << 16;

  SpinLock<LockRank::kCalls> lock_;
  uint32_t last_serial_ = 0;
  Call calls_[kKept];
};
Calls calls;

struct Frame {
  Span span;
  int depth = 0;  // in modules
  bool hides_modules = false;
  bool is_call = false;
  int pass = kNoPass;
  Call call{};  // this call, or the one that this is the backward of
};

struct OpenNode {
  const void* node;
  size_t frames_below;
};

struct Thread {
  // Other threads seldom take it, so it is a spin lock though CUDA and NVTX are called under it.
  SpinLock<LockRank::kThreadSpans> lock;
  Track track;
  std::vector<Frame> frames;

  // Only the thread itself uses these.
  uint64_t next_node = 0;  // the first whose call has not been noted
  std::vector<OpenNode> nodes;
  std::vector<Call> chain;

  bool hides_modules() const { return !frames.empty() && frames.back().hides_modules; }

  Frame& push(Label label, Phase phase, int modules, bool is_shown = true) {
    Frame& frame = frames.emplace_back();
    if (frames.size() > 1) {
      const Frame& below = frames[frames.size() - 2];
      frame.depth = below.depth;
      frame.hides_modules = below.hides_modules;
    }
    frame.depth += modules;
    if (is_shown) frame.span = Span(track, label, phase, frame.depth, phase != Phase::kBackward);
    return frame;
  }

  void pop_to(size_t size) {
    for (; frames.size() > size; frames.pop_back()) frames.back().span.end();
  }

  // Call on the thread itself, before its innermost call changes. A call gets its serial only here,
  // so that inference between a forward and its backward does not push the forward out.
  void note_new_nodes() noexcept {
    const uint64_t first = std::exchange(next_node, at::sequence_number::peek());
    if (first == next_node) return;
    uint32_t serial = 0;
    for (Frame& frame : frames) {
      if (!frame.is_call) continue;
      frame.call.parent = serial;
      if (frame.call.serial == 0) frame.call.serial = calls.add(frame.call);
      serial = frame.call.serial;
    }
    if (serial == 0) return;
    node_table.note(at::RecordFunction::currentThreadId(), next_node, next_node - first,
                    [serial](NodeTable::Origin& origin) { origin.call = serial; });
  }
};

struct Scope {
  Span span;
  Track track;
};

struct Registry {
  Mutex<LockRank::kSpanRegistry> mutex;
  std::set<std::shared_ptr<Thread>> threads;
  std::map<uint64_t, Scope> scopes;
  std::set<uint64_t> tracks_in_use;

  // Tracks are used again, or short-lived threads would add them without end.
  Track take_track(Track::Kind kind) {
    Track track{kind, 0};
    while (!tracks_in_use.insert(track.key()).second) ++track.number;
    return track;
  }
};
Registry* const registry = new Registry;

Track::Kind kind_of_this_thread() {
  if (syscall(SYS_gettid) == getpid()) return Track::kMainThread;
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof name);
  return std::strncmp(name, "pt_autograd", 11) == 0 ? Track::kAutograd : Track::kThread;
}

class Registration {
 public:
  std::shared_ptr<Thread> thread;

  void join() {
    auto made = std::make_shared<Thread>();
    std::lock_guard guard(registry->mutex);
    made->track = registry->take_track(kind_of_this_thread());
    registry->threads.insert(made);
    thread = std::move(made);
  }

  ~Registration() {
    if (!thread) return;
    std::lock_guard guard(registry->mutex);
    registry->threads.erase(thread);
    registry->tracks_in_use.erase(thread->track.key());
  }
};
thread_local Registration registration;

const ForkHandler fork_handler([] {
  new (registry) Registry;
  calls.unlock_after_fork();
  new (&registration.thread) std::shared_ptr<Thread>();
});

Thread& this_thread() {
  if (!registration.thread) registration.join();
  return *registration.thread;
}

// Runs `begin` on this thread's frames if spans are wanted, and gives the place before it.
template <class Begin>
Place entering(Begin begin) noexcept try {
  const bool is_wanted = are_wanted();
  if (!is_wanted && !registration.thread) return 0;
  Thread& thread = this_thread();
  std::lock_guard guard(thread.lock);
  const Place place = thread.frames.size();
  if (is_wanted) begin(thread);
  return place;
} catch (const std::exception&) {
  return PTRDIFF_MAX;
}

void push_call(Thread& thread, Label label, bool is_wrapper = false) {
  thread.note_new_nodes();
  const bool is_wrapped = !thread.frames.empty() && thread.frames.back().call.is_wrapper;
  Frame& frame = thread.push(label, Phase::kForward, is_wrapped ? 0 : 1);
  frame.call = {0, 0, label, is_wrapped, is_wrapper};
  frame.is_call = true;
}

}  // namespace

bool are_wanted() noexcept {
  return events::is_on.load(std::memory_order_relaxed) ||
         nvtx::is_on.load(std::memory_order_relaxed);
}

Place enter_module(uintptr_t module) noexcept {
  return entering([module](Thread& thread) {
    if (thread.hides_modules()) return;
    const auto [label, is_wrapper] = site_finder::span_name_of(module);
    push_call(thread, label, is_wrapper);
  });
}

Place enter_region(Label label) noexcept {
  return entering([label](Thread& thread) {
    if (label == kNoModule || thread.hides_modules()) {
      thread.push(label, Phase::kForward, 0, /*is_shown=*/false);
    } else {
      push_call(thread, label);
    }
    thread.frames.back().hides_modules = true;
  });
}

Place enter(Label label, Phase phase) noexcept {
  return entering([=](Thread& thread) { thread.push(label, phase, 0); });
}

void leave(Place place) noexcept try {
  Thread* const thread = registration.thread.get();
  if (thread == nullptr) return;
  std::lock_guard guard(thread->lock);
  thread->note_new_nodes();
  thread->pop_to(place);
} catch (const std::exception&) {
}

// A module's backward span stays open from one node to the next, for as long as they are its own.
bool begin_node(const void* node, int pass, uint64_t forward_thread,
                int64_t sequence_number) noexcept try {
  Thread& thread = this_thread();
  // AccumulateGrad has no number. It runs just after the node that made its gradient.
  const bool has_number = sequence_number >= 0;
  thread.chain.clear();
  std::lock_guard guard(thread.lock);
  thread.note_new_nodes();
  if (has_number) calls.find(node_table.find(forward_thread, sequence_number).call, thread.chain);
  const OneInstant instant;
  auto& frames = thread.frames;
  // A node may run a backward pass of its own, whose spans go within that node's.
  const size_t floor = thread.nodes.empty() ? 0 : thread.nodes.back().frames_below;
  size_t place = frames.size();
  while (place > floor && frames[place - 1].pass != kNoPass) --place;
  const bool joins = place == frames.size() || frames[place].pass != pass;
  if (joins) {
    thread.pop_to(place);
    thread.push(kBackward, Phase::kBackward, 0).pass = pass;
  }
  ++place;
  for (const Call& call : thread.chain) {
    const bool is_open = place < frames.size() && frames[place].call.serial == call.serial;
    if (!is_open) {
      thread.pop_to(place);
      Frame& frame = thread.push(call.label, Phase::kBackward, call.is_wrapped ? 0 : 1);
      frame.call = call;
      frame.pass = pass;
    }
    ++place;
  }
  if (has_number) thread.pop_to(place);
  thread.nodes.push_back({node, frames.size()});
  return joins;
} catch (const std::exception&) {
  return false;
}

void end_node(const void* node) noexcept {
  Thread* const thread = registration.thread.get();
  if (thread && !thread->nodes.empty() && thread->nodes.back().node == node) {
    thread->nodes.pop_back();
  }
}

void end_pass(int pass) noexcept try {
  const OneInstant instant;
  std::lock_guard guard(registry->mutex);
  for (const auto& thread : registry->threads) {
    std::lock_guard own_guard(thread->lock);
    size_t place = thread->frames.size();
    while (place > 0 && thread->frames[place - 1].pass == pass) --place;
    thread->pop_to(place);
  }
} catch (const std::exception&) {
}

void open_scope(uint64_t id, Label label, Phase phase) noexcept try {
  if (!are_wanted()) return;
  std::lock_guard guard(registry->mutex);
  const Track track = registry->take_track(Track::kScopes);
  registry->scopes[id] = {Span(track, label, phase, 0, false), track};
} catch (const std::exception&) {
}

void close_scope(uint64_t id) noexcept {
  std::lock_guard guard(registry->mutex);
  auto closing = registry->scopes.extract(id);
  if (closing.empty()) return;
  closing.mapped().span.end();
  registry->tracks_in_use.erase(closing.mapped().track.key());
}

}  // namespace memwatch::spans
