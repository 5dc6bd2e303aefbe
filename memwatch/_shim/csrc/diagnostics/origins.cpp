#include "diagnostics/origins.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "base/locks.h"
#include "base/threads.h"
#include "torch/autograd.h"

namespace memwatch::origins {
namespace {

constexpr uint32_t kBackwardPass = 1;

struct Code {
  std::string file;
  std::string name;
  bool is_in_a_library;
  bool is_in_a_compiler;
};

// The GIL guards all of this. No Python code is run, since it could swallow the job's signals.
struct Known {
  Paths paths;
  std::unordered_map<PythonObject*, Code> codes;  // each is kept alive
  std::map<std::pair<const Code*, int>, uint32_t> places;
  std::deque<std::string> texts{"", "a backward pass"};
};
Known& known = *new Known;

std::string attribute(PythonObject* code, const char* name) {
  PythonObject* const value = PyObject_GetAttrString(code, name);
  const char* const text = value ? PyUnicode_AsUTF8AndSize(value, nullptr) : nullptr;
  std::string result = text ? text : "?";
  Py_DecRef(value);
  return result;
}

const Code& code_of(PythonObject* frame) {
  PythonObject* const code = PyFrame_GetCode(frame);
  if (const auto found = known.codes.find(code); found != known.codes.end()) {
    Py_DecRef(code);
    return found->second;
  }
  const std::string file = attribute(code, "co_filename");
  const auto is_in = [&](const std::vector<std::string>& paths) {
    return std::any_of(paths.begin(), paths.end(),
                       [&](const std::string& path) { return file.rfind(path, 0) == 0; });
  };
  // torch lies in site-packages, which may lie in the standard library's folder.
  const bool is_in_a_library = file.rfind(known.paths.libraries[0], 0) == 0 ||
                               (is_in(known.paths.libraries) && !is_in(known.paths.exceptions));
  return known.codes[code] = {file, attribute(code, "co_name"), is_in_a_library,
                              is_in(known.paths.compilers)};
}

uint32_t place_of(const Code& code, int line) {
  const auto [found, is_new] = known.places.try_emplace({&code, line}, known.texts.size());
  if (is_new) known.texts.push_back(code.file + ":" + std::to_string(line) + " in " + code.name);
  return found->second;
}

// With the GIL, for any thread that is not running Python code.
void walk_frames(void* thread_state, Origin& origin) noexcept {
  const bool was_collecting = PyGC_Disable();  // a finalizer must not run inside an allocation
  PythonObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  try {
    for (PythonObject* frame = PyThreadState_GetFrame(thread_state); frame != nullptr;) {
      const Code& code = code_of(frame);
      origin.is_ignored |= code.is_in_a_compiler;
      if (!code.is_in_a_library) origin.place = place_of(code, PyFrame_GetLineNumber(frame));
      Py_DecRef(std::exchange(frame, code.is_in_a_library ? PyFrame_GetBack(frame) : nullptr));
    }
  } catch (const std::bad_alloc&) {
  }
  PyErr_Restore(type, value, traceback);
  if (was_collecting) PyGC_Enable();
}

// An allocation may hold a lock, such as a generator's, that the GIL's holder is waiting for. There
// is no timed wait for the GIL, so this thread waits for it, and the allocation waits for this.
// No count of threads can spare it that: any thread, started by anything, may enter Python at once.
class GilWaiter {
 public:
  GilWaiter() {
    threads::start([this] { serve(); });
  }

  bool walk_in_time(void* thread_state, Origin& origin) {
    const auto deadline = std::chrono::system_clock::now() + kLongestWait;
    std::unique_lock guard(mutex_);
    if (!changed_.wait_until(guard, deadline, [&] { return origin_ == nullptr; })) return false;
    thread_state_ = thread_state;
    origin_ = &origin;
    changed_.notify_all();
    if (changed_.wait_until(guard, deadline, [&] { return origin_ != &origin; })) return true;
    origin_ = nullptr;
    return false;
  }

  const pid_t process = getpid();

 private:
  static constexpr std::chrono::seconds kLongestWait{1};

  void serve() {
    for (std::unique_lock guard(mutex_);;) {
      // The untimed wait would need the libstdc++ of g++ 12. See old_runtime.cpp.
      while (origin_ == nullptr) {
        changed_.wait_until(guard, std::chrono::system_clock::now() + std::chrono::hours(24));
      }
      guard.unlock();
      const int state = PyGILState_Ensure();
      guard.lock();
      if (origin_ != nullptr) walk_frames(thread_state_, *std::exchange(origin_, nullptr));
      guard.unlock();
      changed_.notify_all();
      PyGILState_Release(state);
      guard.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  void* thread_state_ = nullptr;
  Origin* origin_ = nullptr;
};

std::atomic<GilWaiter*> gil_waiter{nullptr};

// A round trip to that thread takes as long as dozens of small operations, so each stack makes it
// only once. A thread can read its own frames with no GIL, since only it changes them. The code
// that decided an answer is kept alive, so its addresses never come to mean other code.
uint64_t hash_of_stack(void* thread_state, const FrameLayout& layout) noexcept {
  const auto word = [](uintptr_t object, int64_t offset) {
    uintptr_t value;
    std::memcpy(&value, reinterpret_cast<const char*>(object) + offset, sizeof value);
    return value;
  };
  uintptr_t frame = word(reinterpret_cast<uintptr_t>(thread_state), layout.top);
  if (layout.top_within >= 0) frame = word(frame, layout.top_within);
  uint64_t hash = 1;
  for (; frame != 0; frame = word(frame, layout.previous)) {
    for (const int64_t offset : {layout.code, layout.instruction}) {
      hash = (hash ^ word(frame, offset)) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 32;
    }
  }
  return hash;
}

struct CachedOrigin {
  uint64_t stack = 0;
  Origin origin;
};
struct Cache {
  FrameLayout layout;
  Mutex<LockRank::kLeaf> lock;  // only ever tried, so that a forked child cannot hang on it
  CachedOrigin by_hash[1 << 13];
};
Cache cache;

bool walk(void* thread_state, Origin& origin) {
  if (holds_the_gil()) return walk_frames(thread_state, origin), true;
  // A forked child, such as a data worker, has no such thread, and nobody reads its lines.
  GilWaiter& own = *gil_waiter;
  return own.process == getpid() && own.walk_in_time(thread_state, origin);
}

bool look_up_or_walk(void* thread_state, Origin& origin) {
  if (cache.layout.top < 0) return walk(thread_state, origin);
  const uint64_t stack = hash_of_stack(thread_state, cache.layout);
  CachedOrigin& answer = cache.by_hash[stack % std::size(cache.by_hash)];
  if (std::unique_lock guard(cache.lock, std::try_to_lock); guard && answer.stack == stack) {
    return origin = answer.origin, true;
  }
  if (!walk(thread_state, origin)) return false;
  if (std::unique_lock guard(cache.lock, std::try_to_lock); guard) answer = {stack, origin};
  return true;
}

}  // namespace

void prepare(Paths paths, const FrameLayout& frames) {
  known.paths = std::move(paths);
  cache.layout = frames;
}

void want_lines() noexcept try {
  if (gil_waiter == nullptr || gil_waiter.load()->process != getpid()) gil_waiter = new GilWaiter;
  lines_are_wanted = true;
} catch (const std::exception&) {
}

const std::string& text_of(uint32_t place) { return known.texts[place]; }

void note() {
  current = {};
  if (!lines_are_wanted) return;
  if (autograd::is_in_backward()) current.place = kBackwardPass;
  void* const thread_state = PyGILState_GetThisThreadState();
  if (thread_state == nullptr) return;
  Origin found;
  if (!look_up_or_walk(thread_state, found)) lines_are_wanted = false;
  if (found.place != 0) current.place = found.place;
  current.is_ignored = found.is_ignored;
}

}  // namespace memwatch::origins
