// Times spans on the GPU, with events that the job never waits for.
//
// A span in a capture gets external events, which each replay of the graph records again.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "backends/cuda/torch/native.h"
#include "core/events.h"

namespace memwatch::cuda::timing {

class Graph;

// A span whose start has been recorded.
struct Stamp {
  DeviceIndex device = -1;
  cudaStream_t stream = nullptr;
  events::Track track{};
  Phase phase = Phase::kNone;
  cudaEvent_t end_event = nullptr;
  std::shared_ptr<Graph> graph;  // if it began in a capture
  size_t place = 0;

  explicit operator bool() const { return device >= 0; }
};

inline thread_local DeviceIndex device_last_allocated_on = -1;

// How many levels of modules are timed. With 0, nothing is.
void set_depth(int depth);

Stamp begin(events::Track track, Label label, Phase phase, int depth) noexcept;
void end(const Stamp& stamp) noexcept;

// For a stretch in which this thread launches nothing. Its starts and ends share one event.
class OneInstant {
 public:
  OneInstant() noexcept;
  OneInstant(const OneInstant&) = delete;
  ~OneInstant();
};

// Just after a capture has begun on the current stream. Gives the graph's id, or 0.
uint64_t capture_has_begun() noexcept;
// With `keep_events`, for a graph that may live on in a copy.
void forget_graph(uint64_t graph, bool keep_events) noexcept;
// Round a replay, on its thread. `graph` is 0 for one that was captured unseen.
void replay_begins(uint64_t graph) noexcept;
void replay_ends() noexcept;

// Reads what is left, and waits a little for a GPU that has not got that far.
void finish() noexcept;

}  // namespace memwatch::cuda::timing
