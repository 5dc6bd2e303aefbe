// Times spans on the GPU, with events that the job never waits for.
//
// A span in a capture gets external events, which each replay of the graph records again.
#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/torch/native.h"
#include "timeline/span.h"

namespace memwatch::cuda::timing {

inline thread_local DeviceIndex device_last_allocated_on = -1;

struct EventClock final : DeviceClock {
  void set_depth(int depth) const override;
  std::shared_ptr<void> begin(events::Track, Label, Phase, int depth) const noexcept override;
  void end(const void* stamp) const noexcept override;
  void set_one_instant(bool is_open) const noexcept override;
  void finish() const noexcept override;
};

// Just after a capture has begun on the current stream. Gives the graph's id, or 0.
uint64_t capture_has_begun() noexcept;
// With `keep_events`, for a graph that may live on in a copy.
void forget_graph(uint64_t graph, bool keep_events) noexcept;
// Round a replay, on its thread. `graph` is 0 for one that was captured unseen.
void replay_begins(uint64_t graph) noexcept;
void replay_ends() noexcept;

}  // namespace memwatch::cuda::timing
