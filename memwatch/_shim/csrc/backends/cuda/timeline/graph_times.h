// The spans that were captured in a graph, and their times in each replay.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/torch/native.h"
#include "base/locks.h"
#include "core/labels.h"

namespace memwatch::cuda::timing {

// A call of memwatch's that fails must not leave an error for the job to find.
inline bool succeeds(cudaError_t error) noexcept {
  if (error != cudaSuccess) cudaGetLastError();
  return error == cudaSuccess;
}

struct Edge {
  bool is_begin;
  Label label;
  Phase phase;
  int64_t time_ns;
};

struct Replay {
  cudaEvent_t start;  // ordinary events, on either side of the launch
  cudaEvent_t end;
  // These are guarded by the graph's lock.
  enum { kLaunching, kUnread, kRead, kOverwritten } state = kLaunching;
  std::vector<Edge> edges;  // timed from `start`
};

class Graph {
 public:
  Graph(DeviceIndex on_device, cudaStream_t origin, unsigned long long id)
      : device(on_device), stream(origin), capture_id(id) {}

  const DeviceIndex device;
  // Only spans on this stream are timed. An event on one that has joined the capture could come
  // after it has been joined back, and spoil the capture.
  const cudaStream_t stream;
  const unsigned long long capture_id;

  // Gives a place for end(), or -1.
  ptrdiff_t begin(Label label, Phase phase) {
    std::lock_guard guard(mutex_);
    if (marks_.size() >= kMaxMarks || !add_mark({true, label, phase, 0})) return -1;
    open_.push_back(marks_.size() - 1);
    return open_.back();
  }

  // A span that overlaps another without nesting is left out.
  void end(size_t place, bool can_record) {
    std::lock_guard guard(mutex_);
    if (can_record && open_.back() == place && add_mark({false, kNoModule, Phase::kNone, 0})) {
      marks_[place].is_paired = marks_.back().is_paired = true;
    }
    open_.erase(std::find(open_.begin(), open_.end(), place));
  }

  // This is the last moment for reading the replay before. `replay` may be null.
  void replay_begins(std::shared_ptr<Replay> replay, bool may_query) {
    std::lock_guard guard(mutex_);
    if (last_ && last_->state == Replay::kUnread && may_query) read(*last_);
    if (last_ && last_->state != Replay::kRead) last_->state = Replay::kOverwritten;
    // Nothing says which of two threads launches first.
    if (launching_++ > 0 && replay) replay->state = Replay::kOverwritten;
    last_ = std::move(replay);
  }

  void replay_ends(Replay* replay) {
    std::lock_guard guard(mutex_);
    --launching_;
    if (replay && replay->state == Replay::kLaunching) replay->state = Replay::kUnread;
  }

  // Returns false while the replay is still running. After true, it does not change again.
  bool settle(Replay& replay) {
    std::lock_guard guard(mutex_);
    if (replay.state == Replay::kUnread) read(replay);
    return replay.state != Replay::kUnread;
  }

  bool has_spans() {
    std::lock_guard guard(mutex_);
    return !marks_.empty();
  }

  void destroy_events() {
    for (const Mark& mark : std::exchange(marks_, {})) succeeds(cudaEventDestroy(mark.event));
  }

 private:
  static constexpr size_t kMaxMarks = 1 << 15;

  struct Mark {
    Edge edge;
    cudaEvent_t event = nullptr;
    bool is_paired = false;
  };

  bool add_mark(const Edge& edge) {
    Mark& mark = marks_.emplace_back(Mark{edge});
    if (!succeeds(cudaEventCreateWithFlags(&mark.event, cudaEventDefault))) {
      marks_.pop_back();
      return false;
    }
    return succeeds(cudaEventRecordWithFlags(mark.event, stream, cudaEventRecordExternal));
  }

  void read(Replay& replay) {
    if (const cudaError_t error = cudaEventQuery(replay.end); !succeeds(error)) {
      if (error != cudaErrorNotReady) replay.state = Replay::kOverwritten;
      return;
    }
    replay.state = Replay::kRead;
    for (const Mark& mark : marks_) {
      if (!mark.is_paired) continue;
      float ms = 0;
      if (!succeeds(cudaEventElapsedTime(&ms, replay.start, mark.event)) || ms < 0) {
        replay.edges.clear();
        replay.state = Replay::kOverwritten;
        return;
      }
      replay.edges.push_back(mark.edge);
      replay.edges.back().time_ns = ms * 1e6;
    }
  }

  // Only calls that do not wait for the GPU are made under this.
  Mutex<LockRank::kTimedGraph> mutex_;
  std::vector<Mark> marks_;
  std::vector<size_t> open_;
  std::shared_ptr<Replay> last_;
  int launching_ = 0;
};

}  // namespace memwatch::cuda::timing
