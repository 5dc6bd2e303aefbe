// One open span, as the timeline, NVTX and the GPU's clock each know it.
#pragma once

#include "core/events.h"
#include "timeline/nvtx.h"

#ifdef MEMWATCH_CUDA
#include "backends/cuda/timeline/timing.h"
#endif

namespace memwatch {

#ifdef MEMWATCH_CUDA
using cuda::timing::OneInstant;
#else
struct OneInstant {};
#endif

class Span {
 public:
  Span() = default;

  // `depth` counts the modules round it and itself. Without `ends_in_order`, another thread may end
  // it, or this one out of turn.
  Span(events::Track track, Label label, Phase phase, [[maybe_unused]] int depth,
       bool ends_in_order) noexcept
      : track_(track) {
    if (nvtx::is_on.load(std::memory_order_relaxed)) {
      nvtx_ = ends_in_order ? kPushed : kBegun;
      if (ends_in_order) {
        nvtx::push(label, phase);
      } else {
        range_ = nvtx::begin(label, phase);
      }
    }
    if (!events::is_on.load(std::memory_order_relaxed)) return;
    is_queued_ = events::add_begin(track, label, phase);
#ifdef MEMWATCH_CUDA
    if (phase != Phase::kGraph) stamp_ = cuda::timing::begin(track, label, phase, depth);
#endif
  }

  void end() noexcept {
#ifdef MEMWATCH_CUDA
    if (stamp_) cuda::timing::end(stamp_);
#endif
    if (is_queued_ && events::is_on) events::add_end(track_);
    if (nvtx_ == kPushed) nvtx::pop();
    if (nvtx_ == kBegun) nvtx::end(range_);
  }

 private:
  events::Track track_{};
  bool is_queued_ = false;
  enum : uint8_t { kAbsent, kPushed, kBegun } nvtx_ = kAbsent;
  uint64_t range_ = 0;
#ifdef MEMWATCH_CUDA
  cuda::timing::Stamp stamp_;
#endif
};

}  // namespace memwatch
