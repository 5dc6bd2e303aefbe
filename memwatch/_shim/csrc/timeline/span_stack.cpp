#include "timeline/span_stack.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "base/fork.h"
#include "core/accounts.h"
#include "timeline/call_log.h"
#include "timeline/span.h"

namespace memwatch::spans {
namespace {

using events::Track;

constexpr int kNoPass = -1;
// A backward pass can come after the thread that ran its forward has ended, as in DataParallel.
constexpr size_t kEndedThreadsKept = 64;

struct Frame {
  Span span;
  Account account = kNoAccount;
  bool is_step = false;  // an optimizer's
  int depth = 0;         // in modules
  bool hides_modules = false;
  bool is_call = false;
  int pass = kNoPass;
  CallLog::Call call{};  // this call, or the one that this is the backward of
};

struct OpenScope {
  uint64_t id;
  Account account;
  size_t frames_below;
};

struct OpenNode {
  const void* node;
  size_t frames_below;
};

struct Thread {
  // Other threads seldom take it, so it is a spin lock though CUDA and NVTX are called under it.
  SpinLock<LockRank::kThreadSpans> lock;
  Track track;
  CurrentAccount* account = &current_account;  // null once the thread has ended
  std::vector<Frame> frames;
  std::vector<OpenScope> scopes;
  std::shared_ptr<CallLog> calls = std::make_shared<CallLog>();

  // Only the thread itself uses these.
  std::vector<OpenNode> nodes;
  uint64_t last_forward_thread = 0;
  std::shared_ptr<CallLog> last_forward_calls;
  std::vector<CallLog::Call> chain;

  bool hides_modules() const { return !frames.empty() && frames.back().hides_modules; }

  Frame& push(Label label, Phase phase, int modules, bool is_shown = true) {
    Frame& frame = frames.emplace_back();
    if (frames.size() > 1) {
      const Frame& below = frames[frames.size() - 2];
      frame.depth = below.depth;
      frame.hides_modules = below.hides_modules;
      frame.account = below.account;
    }
    frame.depth += modules;
    frame.is_step = phase == Phase::kOptimizer;
    if (is_shown && phase != Phase::kGraph) frame.account = account_of(label, phase);
    if (is_shown) frame.span = Span(track, label, phase, frame.depth, phase != Phase::kBackward);
    return frame;
  }

  void pop_to(size_t size) {
    for (; frames.size() > size; frames.pop_back()) {
      Frame& frame = frames.back();
      frame.span.end();
      if (frame.is_call) calls->leave(frame.call, at::sequence_number::peek());
    }
  }

  // The innermost of the scopes and the lowest `size` frames.
  Account account_at(size_t size) const noexcept {
    if (!scopes.empty() && scopes.back().frames_below >= size) return scopes.back().account;
    return size == 0 ? kNoAccount : frames[size - 1].account;
  }

  void update_account() noexcept {
    if (account == nullptr) return;
    size_t size = frames.size();
    account->account.store(account_at(size), std::memory_order_relaxed);
    while (size > 0 && frames[size - 1].is_step) --size;
    account->within_closure.store(account_at(size), std::memory_order_relaxed);
  }
};

struct Scope {
  Span span;
  Track track;
  std::shared_ptr<Thread> thread;
};

struct Registry {
  Mutex<LockRank::kSpanRegistry> mutex;
  std::set<std::shared_ptr<Thread>> threads;
  std::map<uint64_t, std::shared_ptr<CallLog>> calls;  // by autograd's id of the thread
  std::list<uint64_t> ended;  // not a deque, which allocates as a fork handler makes it
  std::map<uint64_t, Scope> scopes;
  uint64_t last_scope = 0;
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
    id_ = at::RecordFunction::currentThreadId();
    std::lock_guard guard(registry->mutex);
    made->track = registry->take_track(kind_of_this_thread());
    registry->calls[id_] = made->calls;
    registry->threads.insert(made);
    thread = std::move(made);
  }

  ~Registration() {
    if (!thread) return;
    std::lock_guard guard(registry->mutex);
    std::lock_guard own_guard(thread->lock);
    thread->account = nullptr;
    registry->threads.erase(thread);
    registry->tracks_in_use.erase(thread->track.key());
    try {
      registry->ended.push_back(id_);
    } catch (const std::bad_alloc&) {
      registry->calls.erase(id_);
    }
    if (registry->ended.size() > kEndedThreadsKept) {
      registry->calls.erase(registry->ended.front());
      registry->ended.pop_front();
    }
  }

 private:
  uint64_t id_ = 0;
};
thread_local Registration registration;

const ForkHandler fork_handler([] {
  const uint64_t last_scope = registry->last_scope;
  new (registry) Registry;
  registry->last_scope = last_scope;
  new (&registration.thread) std::shared_ptr<Thread>();
  new (&current_account) CurrentAccount();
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
  if (is_wanted && !begin(thread)) return kNeedsLabel;
  thread.update_account();
  return place;
} catch (const std::exception&) {
  return PTRDIFF_MAX;
}

void push_call(Thread& thread, Label label, bool is_wrapper = false) {
  const bool is_wrapped = !thread.frames.empty() && thread.frames.back().call.is_wrapper;
  Frame& frame = thread.push(label, Phase::kForward, is_wrapped ? 0 : 1);
  frame.call = thread.calls->enter(label, is_wrapper, is_wrapped, at::sequence_number::peek());
  frame.is_call = true;
}

void find_chain(Thread& thread, uint64_t forward_thread, int64_t sequence_number) {
  if (thread.last_forward_thread != forward_thread || !thread.last_forward_calls) {
    std::lock_guard guard(registry->mutex);
    const auto found = registry->calls.find(forward_thread);
    thread.last_forward_thread = forward_thread;
    thread.last_forward_calls = found == registry->calls.end() ? nullptr : found->second;
  }
  if (thread.last_forward_calls) thread.last_forward_calls->find(sequence_number, thread.chain);
}

}  // namespace

bool are_wanted() noexcept {
  constexpr auto relaxed = std::memory_order_relaxed;
  return is_charging.load(relaxed) || events::is_on.load(relaxed) || nvtx::is_on.load(relaxed);
}

Place enter_module(Label label, bool is_wrapper) noexcept {
  return entering([=](Thread& thread) {
    if (thread.hides_modules()) return true;
    if (label != kNoModule) push_call(thread, label, is_wrapper);
    return label != kNoModule;
  });
}

Place enter_region(Label label) noexcept {
  return entering([label](Thread& thread) {
    if (label == kNoModule || thread.hides_modules()) {
      thread.push(label, Phase::kForward, 0, /*is_shown=*/false);
    } else {
      push_call(thread, label);
    }
    return thread.frames.back().hides_modules = true;
  });
}

Place enter(Label label, Phase phase) noexcept {
  return entering([=](Thread& thread) {
    thread.push(label, phase, 0);
    return true;
  });
}

void leave(Place place) noexcept try {
  Thread* const thread = registration.thread.get();
  if (thread == nullptr) return;
  std::lock_guard guard(thread->lock);
  thread->pop_to(place);
  thread->update_account();
} catch (const std::exception&) {
}

// A module's backward span stays open from one node to the next, for as long as they are its own.
bool begin_node(const void* node, int pass, uint64_t forward_thread,
                int64_t sequence_number) noexcept try {
  Thread& thread = this_thread();
  // AccumulateGrad has no number. It runs just after the node that made its gradient.
  const bool has_number = sequence_number >= 0;
  thread.chain.clear();
  if (has_number) find_chain(thread, forward_thread, sequence_number);

  std::lock_guard guard(thread.lock);
  [[maybe_unused]] const OneInstant instant{};
  auto& frames = thread.frames;
  // A node may run a backward pass of its own, whose spans go within that node's.
  const size_t floor = thread.nodes.empty() ? 0 : thread.nodes.back().frames_below;
  size_t place = frames.size();
  while (place > floor && frames[place - 1].pass != kNoPass) --place;
  const bool joins = place == frames.size() || frames[place].pass != pass;
  if (joins) {
    thread.pop_to(place);
    Frame& root = thread.push(kBackward, Phase::kBackward, 0);
    root.account = account_of(kNoModule, Phase::kBackward);
    root.pass = pass;
  }
  ++place;
  for (const CallLog::Call& call : thread.chain) {
    const bool is_open = place < frames.size() && frames[place].call.serial == call.serial &&
                         frames[place].call.label == call.label;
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
  thread.update_account();
  return joins;
} catch (const std::exception&) {
  return false;
}

void end_node(const void* node) noexcept {
  Thread* const thread = registration.thread.get();
  if (thread && !thread->nodes.empty() && thread->nodes.back().node == node)
    thread->nodes.pop_back();
}

void end_pass(int pass) noexcept try {
  [[maybe_unused]] const OneInstant instant{};
  std::lock_guard guard(registry->mutex);
  for (const auto& thread : registry->threads) {
    std::lock_guard own_guard(thread->lock);
    size_t place = thread->frames.size();
    while (place > 0 && thread->frames[place - 1].pass == pass) --place;
    thread->pop_to(place);
    thread->update_account();
  }
} catch (const std::exception&) {
}

uint64_t open_scope(Label label, Phase phase) noexcept try {
  if (!are_wanted()) return 0;
  Thread& thread = this_thread();
  std::lock_guard guard(registry->mutex);
  const uint64_t id = ++registry->last_scope;
  const Track track = registry->take_track(Track::kScopes);
  registry->scopes[id] = {Span(track, label, phase, 0, false), track, registration.thread};
  if (phase == Phase::kScope) {
    std::lock_guard own_guard(thread.lock);
    thread.scopes.push_back({id, account_of(label, phase), thread.frames.size()});
    thread.update_account();
  }
  return id;
} catch (const std::exception&) {
  return 0;
}

void close_scope(uint64_t id) noexcept {
  std::lock_guard guard(registry->mutex);
  auto closing = registry->scopes.extract(id);
  if (closing.empty()) return;
  auto& [span, track, thread] = closing.mapped();
  span.end();
  registry->tracks_in_use.erase(track.key());
  std::lock_guard own_guard(thread->lock);
  auto& open = thread->scopes;
  open.erase(std::remove_if(open.begin(), open.end(), [&](auto& each) { return each.id == id; }),
             open.end());
  thread->update_account();
}

}  // namespace memwatch::spans
