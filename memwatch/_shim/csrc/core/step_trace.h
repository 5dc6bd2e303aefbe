// One step's allocated bytes by kind, for the pages' plot. The ledger's lock guards it.
//
// It follows one step at a time, and keeps the highest. Once steps are alike, or none has been
// higher for a while, it rests until the level is well above that step's peak. So a steady job's
// allocations never come here.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <vector>

#include "core/sites.h"

namespace memwatch {

using BytesByKind = std::array<int64_t, std::size(sites::kKindNames)>;

// The highest level in a stretch of allocations.
struct StepPoint {
  int64_t allocations = 0;  // the ledger's count
  int64_t total_bytes = 0;  // exact, while the kinds include estimates of small blocks
  BytesByKind kinds{};      // the last, "other", is to be read as the rest of the total
  SiteId site = kNoSite;    // of the latest allocation that had one
};

struct StepCurve {
  int64_t step = 0;
  int64_t start = 0, end = 0;  // the ledger's counts of allocations
  int64_t peak_bytes = 0;
  bool is_whole = false;  // from one step's end to the next
  std::vector<StepPoint> points{};

  // A first step also builds the model. It, or a part of a step, must be clearly higher to be kept.
  int64_t rank() const noexcept {
    return is_whole && step > 1 ? peak_bytes : peak_bytes - peak_bytes / 32;
  }
};

class StepTrace {
 public:
  static constexpr size_t kMaxPoints = 400;

  // What the sites hold now. It is up to date only between begin() and finish().
  BytesByKind kinds{};

  // Allocates only the first time, and may then throw std::bad_alloc.
  void begin(int64_t level, int64_t allocations, bool is_at_a_steps_start) {
    kept_.points.reserve(kMaxPoints);
    open_.points.reserve(kMaxPoints);
    open_.points.assign(1, {allocations, level, kinds, kNoSite});
    open_.start = open_.end = allocations;
    open_.peak_bytes = level;
    open_.is_whole = is_at_a_steps_start;
    stride_ = 1;
    next_point_at_ = allocations + 1;
  }

  // Returns false if the step has become too long to follow, and must be finished.
  bool note_level(int64_t level, int64_t allocations, SiteId site) noexcept {
    std::vector<StepPoint>& points = open_.points;
    open_.end = allocations;
    open_.peak_bytes = std::max(open_.peak_bytes, level);
    if (allocations < next_point_at_) {
      if (level > points.back().total_bytes) points.back() = {allocations, level, kinds, site};
      return true;
    }
    if (points.size() == kMaxPoints) halve();
    points.push_back({allocations, level, kinds, site});
    next_point_at_ += stride_;
    return stride_ <= kMaxStride;
  }

  // For blocks whose kind has come out late, and that have been live since that allocation.
  void correct(const BytesByKind& change, int64_t since) noexcept {
    const auto apply = [&](BytesByKind& to) {
      for (size_t kind = 0; kind < to.size(); ++kind) to[kind] += change[kind];
    };
    apply(kinds);
    for (StepPoint& point : open_.points) {
      if (point.allocations >= since) apply(point.kinds);
    }
  }

  // Whether finish() could keep the step that is being followed.
  bool may_be_kept() const noexcept { return open_.peak_bytes > kept_.rank(); }

  void finish(int64_t step, bool is_at_a_steps_end) noexcept {
    open_.step = step;
    open_.is_whole &= is_at_a_steps_end;
    const bool is_alike = 64 * std::abs(open_.peak_bytes - last_peak_bytes_) <= last_peak_bytes_;
    like_steps_ = is_alike ? like_steps_ + 1 : 0;
    last_peak_bytes_ = open_.peak_bytes;
    const bool is_higher = open_.rank() > kept_.rank();
    lower_steps_ = is_higher ? 0 : lower_steps_ + 1;
    if (is_higher) std::swap(open_, kept_);
  }

  // What had passed for steps were only some optimizers' updates.
  void doubt_past_steps() noexcept {
    kept_.is_whole = false;
    like_steps_ = lower_steps_ = 0;
  }

  bool is_steady() const noexcept {
    return like_steps_ >= kLikeStepsBeforeResting || lower_steps_ >= kLowerStepsBeforeResting;
  }
  bool is_well_above_the_kept_step(int64_t level) const noexcept {
    return level > kept_.peak_bytes + kept_.peak_bytes / 32;
  }

  const StepCurve& kept() const noexcept { return kept_; }
  // The kept step, or the one that is being followed if that is higher so far.
  StepCurve highest_so_far(int64_t step) const {
    StepCurve so_far = open_;
    so_far.step = step;
    so_far.is_whole = false;
    return so_far.rank() > kept_.rank() ? so_far : kept_;
  }

 private:
  static constexpr int64_t kMaxStride = 4096;  // so it gives up after 1.6 million allocations
  static constexpr int kLikeStepsBeforeResting = 3, kLowerStepsBeforeResting = 32;

  void halve() noexcept {
    std::vector<StepPoint>& points = open_.points;
    for (size_t index = 0; index < kMaxPoints / 2; ++index) {
      const StepPoint &first = points[2 * index], &second = points[2 * index + 1];
      points[index] = second.total_bytes > first.total_bytes ? second : first;
    }
    points.resize(kMaxPoints / 2);
    stride_ *= 2;
  }

  StepCurve open_, kept_;
  int64_t stride_ = 1;  // the allocations that one point stands for
  int64_t next_point_at_ = 0;
  int64_t last_peak_bytes_ = 0;
  int like_steps_ = 0, lower_steps_ = 0;
};

}  // namespace memwatch
