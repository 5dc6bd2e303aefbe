#include "backends/cuda/allocator/captures.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>

#include "base/locks.h"
#include "base/python.h"
#include "base/warning.h"

namespace memwatch::cuda::captures {
namespace {

struct Route {
  PoolKey pool;
  Filter filter;
};

struct Capture {
  PoolKey pool;
  cudaStream_t stream;
  std::thread::id thread;
  bool is_waiting = true;  // for guards to end
  bool has_begun = false;
  bool was_abandoned = false;
};

struct State {
  Mutex<LockRank::kCaptures> mutex;  // only CUDA queries and filters are called under it
  std::vector<Route> routes;
  std::vector<Capture> captures;
  std::set<PoolKey> ended_for_torch;
  std::atomic<int> guards{0};
};
State& state = *new State;

class Change {
 public:
  Change() : guard_(state.mutex) {}
  ~Change() { any_is_open = !state.routes.empty() || !state.captures.empty(); }

 private:
  const std::lock_guard<decltype(State::mutex)> guard_;
};

template <class Items>
auto find_by_pool(Items& items, const PoolKey& pool) {
  return std::find_if(items.begin(), items.end(), [&](auto& item) { return item.pool == pool; });
}

bool is_routed_to(const PoolKey& pool) {
  return find_by_pool(state.routes, pool) != state.routes.end();
}

// The stream decides, since torch ends and begins the routing around each conditional node.
bool is_under_way(Capture& capture) {
  if (capture.is_waiting) return true;
  if (is_capturing(capture.stream)) return capture.has_begun = true;
  // torch begins the routing and then the capture, and only their thread knows that it has not.
  return !capture.has_begun && !capture.was_abandoned && is_routed_to(capture.pool) &&
         capture.thread != std::this_thread::get_id();
}

// The holder of a NoCaptureGuard waits for the GPU, and may need the GIL to record history.
void wait_for_guards() {
  if (state.guards == 0) return;
  void* const python = holds_the_gil() ? PyEval_SaveThread() : nullptr;
  const auto began = std::chrono::steady_clock::now();
  for (bool has_warned = false; state.guards > 0;) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    if (!has_warned && std::chrono::steady_clock::now() - began > std::chrono::seconds(10)) {
      warn("A capture is waiting for another thread to give memory back, which waits for the GPU. ",
           "", "MEMWATCH_RELEASE_POOLS=0, with caching on, avoids this.");
      has_warned = true;
    }
  }
  if (python != nullptr) PyEval_RestoreThread(python);
}

}  // namespace

bool begin_routing(const PoolKey& pool, const Filter& filter) {
  // A graph's filter accepts nothing until its capture has begun. Any other accepts its caller.
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(pool.first);
  const bool announces_capture = stream != nullptr && !is_capturing(stream) && !filter(stream);
  {
    const Change change;
    state.ended_for_torch.erase(pool);
    state.routes.push_back({pool, filter});
    if (announces_capture) {
      state.captures.push_back({pool, stream, std::this_thread::get_id()});
    }
  }
  if (announces_capture) {
    wait_for_guards();
    std::lock_guard guard(state.mutex);
    for (Capture& capture : state.captures) {
      if (capture.stream == stream) capture.is_waiting = false;
    }
  }
  return announces_capture;
}

bool is_capturing_here() noexcept try {
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  return stream != nullptr && is_capturing(stream);
} catch (const std::exception&) {
  return false;
}

void cancel_routing(const PoolKey& pool, bool announced_capture) {
  const auto erase_last = [&](auto& items) {
    const auto last =
        std::find_if(items.rbegin(), items.rend(), [&](auto& item) { return item.pool == pool; });
    if (last != items.rend()) items.erase(std::next(last).base());
  };
  const Change change;
  erase_last(state.routes);
  if (announced_capture) erase_last(state.captures);
}

bool end_routing(const PoolKey& pool) {
  const Change change;
  if (const auto route = find_by_pool(state.routes, pool); route != state.routes.end()) {
    state.routes.erase(route);
  }
  return state.ended_for_torch.erase(pool) == 0;
}

bool is_routed(DeviceIndex device, cudaStream_t stream) {
  // This comes first, because the filter of a graph that failed can outlive the graph, and reads it
  // when the stream is capturing. It also covers captures that torch did not begin.
  const bool capturing = is_capturing(stream);
  if (!any_is_open) return capturing;
  std::lock_guard guard(state.mutex);
  if (capturing) {
    for (Capture& capture : state.captures) capture.has_begun |= capture.stream == stream;
    return true;
  }
  return std::any_of(state.routes.begin(), state.routes.end(), [&](const Route& route) {
    return route.pool.first == device && route.filter(stream);
  });
}

bool has_routing(DeviceIndex device) {
  std::lock_guard guard(state.mutex);
  return std::any_of(state.routes.begin(), state.routes.end(),
                     [&](const Route& route) { return route.pool.first == device; });
}

std::optional<PoolKey> capture_begun_on(cudaStream_t stream) {
  std::lock_guard guard(state.mutex);
  for (auto capture = state.captures.rbegin(); capture != state.captures.rend(); ++capture) {
    if (capture->stream == stream && is_under_way(*capture)) return capture->pool;
  }
  return std::nullopt;
}

std::vector<Finished> take_finished() {
  std::vector<Finished> finished;
  const Change change;
  for (auto capture = state.captures.begin(); capture != state.captures.end();) {
    const bool over = !is_under_way(*capture);
    const auto route = find_by_pool(state.routes, capture->pool);
    const bool routed = route != state.routes.end();
    // Another thread might only have caught torch between ending the capture and the routing.
    const bool is_ours = capture->thread == std::this_thread::get_id();
    const bool failed = capture->has_begun && is_ours;
    capture->was_abandoned |= over && is_ours;
    if (!over || (routed && !failed)) {
      ++capture;
      continue;
    }
    if (routed) {
      state.routes.erase(route);
      state.ended_for_torch.insert(capture->pool);
    }
    finished.push_back({capture->pool, capture->stream, routed});
    capture = state.captures.erase(capture);
  }
  return finished;
}

// Counted before the check, so that either this sees a new capture or the capture sees this.
NoCaptureGuard::NoCaptureGuard() : granted_(true) {
  ++state.guards;
  if (!any_is_open) return;
  std::lock_guard guard(state.mutex);
  granted_ = std::none_of(state.captures.begin(), state.captures.end(), is_under_way);
  if (!granted_) --state.guards;
}

NoCaptureGuard::~NoCaptureGuard() {
  if (granted_) --state.guards;
}

}  // namespace memwatch::cuda::captures
