#include "backends/cuda/timeline/clock.h"

#include <cmath>

namespace memwatch::cuda::timing {
namespace {

constexpr int64_t kRebaseAfterNs = 500'000'000;
// The estimate can only be pushed later, so it is let fall back by what two clocks can drift.
constexpr int64_t kDriftOneIn = 20'000;
constexpr int64_t kLongestHoldNs = 400'000'000;

using events::Event;

uint32_t last_lane = 0;

}  // namespace

void Clock::add(Point point) {
  device_ = point.device;
  const auto [found, is_new] = lanes_.try_emplace({point.track.key(), point.stream});
  if (is_new) found->second.track = {events::Track::kGpu, ++last_lane};
  found->second.unread.push_back(std::move(point));
}

void Clock::read(std::vector<cudaEvent_t>& spent, bool hold_nothing) {
  for (auto& [key, lane] : lanes_) {
    while (!lane.unread.empty() && read_next(lane, spent)) lane.unread.pop_front();
  }
  for (auto& [key, lane] : lanes_) queue_held(lane, hold_nothing);
}

size_t Clock::unread() const {
  size_t count = 0;
  for (const auto& [key, lane] : lanes_) count += lane.unread.size();
  return count;
}

cudaError_t Clock::read_device_time(cudaEvent_t event, int64_t& time_ns) {
  float ms = 0;
  const cudaError_t error = base_ ? cudaEventElapsedTime(&ms, base_, event) : cudaEventQuery(event);
  succeeds(error);
  time_ns = base_ns_ + std::llround(ms * 1e6);
  return error;
}

bool Clock::read_next(Lane& lane, std::vector<cudaEvent_t>& spent) {
  const Point& point = lane.unread.front();
  if (point.event == nullptr) {
    hold(lane, {point.edge.is_begin, point.edge.label, point.edge.phase, lane.last_read_ns});
    return true;
  }
  int64_t time_ns = 0;
  if (point.replay && !point.graph->settle(*point.replay)) return false;
  const cudaError_t error =
      point.is_recorded ? read_device_time(point.event, time_ns) : cudaSuccess;
  if (error == cudaErrorNotReady) return false;
  if (error != cudaSuccess) {  // the context is broken, most likely
    events::count_dropped(1);
    while (!lane.open.empty()) leave_out_innermost(lane);
    base_ = nullptr;
    to_host_ns_ = INT64_MIN;
    return true;
  }
  if (!point.is_recorded) {
    if (!lane.open.empty()) leave_out_innermost(lane);
    spent.push_back(point.event);
    return true;
  }

  lane.last_read_ns = time_ns;
  const bool is_overwritten = point.replay && point.replay->state == Replay::kOverwritten;
  const Label label = is_overwritten ? Label{kOverwrittenReplay} : point.edge.label;
  hold(lane, {point.edge.is_begin, label, point.edge.phase, time_ns});
  for (size_t i = 0; point.replay && i < point.replay->edges.size(); ++i) {
    Edge inner = point.replay->edges[i];
    inner.time_ns += time_ns;
    hold(lane, inner);
  }

  if (base_ == nullptr || time_ns - base_ns_ > kRebaseAfterNs) {
    to_host_ns_ -= (time_ns - base_ns_) / kDriftOneIn;
    if (base_ != nullptr) spent.push_back(base_);
    base_ = point.event;
    base_ns_ = time_ns;
  } else {
    spent.push_back(point.event);
  }
  to_host_ns_ = std::max(to_host_ns_, point.edge.time_ns - time_ns);
  return true;
}

void Clock::hold(Lane& lane, const Edge& edge) {
  if (!edge.is_begin && lane.open.empty()) return;
  if (lane.held.empty()) lane.held_since_ns = events::now_ns();
  if (edge.is_begin) {
    lane.open.push_back(lane.held.size());
  } else {
    lane.open.pop_back();
  }
  const auto kind = edge.is_begin ? Event::kBegin : Event::kEnd;
  lane.held.push_back({kind, edge.phase, device_, edge.label, lane.track, edge.time_ns});
}

// If its start has been written already, it ends where the last thing within it did, and says so.
void Clock::leave_out_innermost(Lane& lane) {
  if (lane.open.back() >= 0) {
    lane.held.erase(lane.held.begin() + lane.open.back());
  } else {
    lane.held.push_back({Event::kEndAfterDrops, Phase::kNone, device_, 0, lane.track, 0});
  }
  lane.open.pop_back();
}

void Clock::queue_held(Lane& lane, bool hold_nothing) {
  const bool may_hold = !hold_nothing && events::now_ns() - lane.held_since_ns < kLongestHoldNs;
  const bool holds_open = may_hold && !lane.open.empty() && lane.open.front() >= 0;
  const size_t count = holds_open ? lane.open.front() : lane.held.size();
  if (count == 0) return;
  std::vector<Event> timed(lane.held.begin(), lane.held.begin() + count);
  for (Event& event : timed) {
    if (lane.queued_depth == 0) lane.shift_ns = std::max(to_host_ns_, lane.last_ns - event.time_ns);
    lane.queued_depth += event.kind == Event::kBegin ? 1 : -1;
    event.time_ns = lane.last_ns = std::max(lane.last_ns, event.time_ns + lane.shift_ns);
  }
  events::add_timed(timed);
  lane.held.erase(lane.held.begin(), lane.held.begin() + count);
  lane.held_since_ns = events::now_ns();
  for (ptrdiff_t& place : lane.open) place -= count;
}

}  // namespace memwatch::cuda::timing
