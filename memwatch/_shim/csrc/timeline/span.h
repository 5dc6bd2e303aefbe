// One open span, as the timeline, NVTX and the GPU's clock each know it.
#pragma once

#include <memory>

#include "core/events.h"
#include "timeline/nvtx.h"

namespace memwatch {

// Times spans on an accelerator. The default times nothing.
struct DeviceClock {
  // How many levels of modules are timed. With 0, nothing is.
  virtual void set_depth(int /*depth*/) const {}
  // Gives what end() takes, or null for a span that is not timed.
  virtual std::shared_ptr<void> begin(events::Track, Label, Phase, int /*depth*/) const noexcept {
    return nullptr;
  }
  virtual void end(const void* /*stamp*/) const noexcept {}
  virtual void set_one_instant(bool /*is_open*/) const noexcept {}
  // Reads what is left, and waits a little for a device that has not got that far.
  virtual void finish() const noexcept {}
};
inline const DeviceClock no_device_clock{};
inline std::atomic<const DeviceClock*> device_clock{&no_device_clock};

// For a stretch in which this thread launches nothing, so that its starts and ends share one time.
struct OneInstant {
  OneInstant() noexcept { device_clock.load()->set_one_instant(true); }
  OneInstant(const OneInstant&) = delete;
  ~OneInstant() { device_clock.load()->set_one_instant(false); }
};

class Span {
 public:
  Span() = default;

  // `depth` counts the modules round it and itself. Without `ends_in_order`, another thread may end
  // it, or this one out of turn.
  Span(events::Track track, Label label, Phase phase, int depth, bool ends_in_order) noexcept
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
    if (phase != Phase::kGraph) stamp_ = device_clock.load()->begin(track, label, phase, depth);
  }

  void end() noexcept {
    if (stamp_) device_clock.load()->end(stamp_.get());
    if (is_queued_ && events::is_on) events::add_end(track_);
    if (nvtx_ == kPushed) nvtx::pop();
    if (nvtx_ == kBegun) nvtx::end(range_);
  }

 private:
  events::Track track_{};
  bool is_queued_ = false;
  enum : uint8_t { kAbsent, kPushed, kBegun } nvtx_ = kAbsent;
  uint64_t range_ = 0;
  std::shared_ptr<void> stamp_;
};

}  // namespace memwatch
