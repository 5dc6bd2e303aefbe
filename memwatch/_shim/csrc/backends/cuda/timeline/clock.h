// Reads one device's recorded events once it has reached them, and puts them on the host's clock.
//
// No event is recorded for the purpose. The GPU cannot reach an event before the host has recorded
// it, so the clocks are apart by at least each event's difference, and by just that when it is
// idle.
#pragma once

#include <deque>
#include <map>

#include "backends/cuda/timeline/graph_times.h"
#include "core/events.h"

namespace memwatch::cuda::timing {

// The start or end of a span, on its way through the GPU.
struct Point {
  DeviceIndex device;
  cudaStream_t stream;
  events::Track track;
  Edge edge;                               // with the host's time
  cudaEvent_t event;                       // null if it has the time of the point before it
  bool is_recorded = true;                 // if not, it is the end of a span that must be left out
  std::shared_ptr<Graph> graph = nullptr;  // with `replay`, at the start of one
  std::shared_ptr<Replay> replay = nullptr;
};

class Clock {
 public:
  void add(Point point);
  // Queues the spans that have ended, and adds the events that are done with to `spent`.
  void read(std::vector<cudaEvent_t>& spent, bool hold_nothing);
  size_t unread() const;

 private:
  struct Lane {
    events::Track track;
    std::deque<Point> unread;
    int64_t last_read_ns = 0;
    // Held until the outermost has ended, or for a while, so that the clocks' difference can
    // settle.
    std::vector<events::Event> held;
    int64_t held_since_ns = 0;
    std::vector<ptrdiff_t> open;  // places in `held`, negative for those that have been queued
    int64_t shift_ns = 0;         // is fixed for as long as a queued span is open
    int queued_depth = 0;
    int64_t last_ns = 0;
  };

  cudaError_t read_device_time(cudaEvent_t event, int64_t& time_ns);
  bool read_next(Lane& lane, std::vector<cudaEvent_t>& spent);
  void hold(Lane& lane, const Edge& edge);
  void leave_out_innermost(Lane& lane);
  void queue_held(Lane& lane, bool hold_nothing);

  DeviceIndex device_ = 0;
  std::map<std::pair<uint64_t, cudaStream_t>, Lane> lanes_;
  // Times come as floats, so the event that they are measured from moves along.
  cudaEvent_t base_ = nullptr;
  int64_t base_ns_ = 0;
  int64_t to_host_ns_ = INT64_MIN;
};

}  // namespace memwatch::cuda::timing
