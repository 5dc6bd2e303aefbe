// A profile that is kept beside a record. Only one thread may use it.
#pragma once

#include <chrono>
#include <map>
#include <string>

#include "base/threads.h"
#include "core/profile.h"
#include "record/profile_json.h"
#include "record/replace_file.h"

namespace memwatch {

class ProfileFile {
 public:
  FilePlace place;

  struct Device {
    Moment now, peak;
  };
  // As of the last call of update() that returned true.
  std::map<int, Device> devices;

  // Returns whether it has read the ledgers. `now` is how long the process has been running.
  // `is_steady` says that the job has reached nothing new since the last call.
  bool update(const std::vector<int>& numbers, bool is_urgent, std::chrono::nanoseconds now,
              bool is_steady = false) {
    has_been_steady_ &= is_steady;
    const bool is_rested = now >= read_at_ + (has_been_steady_ ? kSteadyPeriod : kPeriod);
    if (profile_mode == ProfileMode::kOff || (!is_urgent && !is_rested)) return false;
    read_at_ = now;
    for (const int number : numbers) {
      if (ledger_of(number).is_used()) read(number);
    }
    // Encoding a large profile takes milliseconds, so it is given a small share of one core.
    const bool is_due = now >= written_at_ + cost_ * (has_new_peak_ ? 50 : 2000);
    if (is_urgent || (has_changed_ && is_due)) write(now);
    has_been_steady_ = !has_new_peak_;
    return true;
  }

 private:
  static constexpr std::chrono::milliseconds kPeriod{500}, kSteadyPeriod{2000}, kHighestCost{5};
  static constexpr size_t kMaxBytes = 1 << 20;

  void read(int number) {
    Device& device = devices[number];
    const Moment now = std::exchange(device.now, profile::read(number, Composition::kNow));
    const Moment peak =
        std::exchange(device.peak, profile::read(number, Composition::kLifetimePeak));
    has_new_peak_ |= peak.total_bytes != device.peak.total_bytes;
    has_changed_ |= now.allocations != device.now.allocations ||
                    now.total_bytes != device.now.total_bytes || now.step != device.now.step;
  }

  void write(std::chrono::nanoseconds now) {
    if (devices.empty() || place.path.empty()) return;
    const auto began = threads::time_worked();
    std::vector<profile_json::View> views;
    for (const auto& [number, device] : devices) {
      Ledger& ledger = ledger_of(number);
      views.push_back({number, "now", device.now});
      views.push_back({number, "peak", device.peak, ledger.read_curve()});
      views.push_back(
          {number, "grown", profile_json::latest_rises(ledger.read_sites(Composition::kHighs))});
      views.push_back({number, "allocated", ledger.read_sites(Composition::kEverAllocated)});
    }
    replace_file(place, profile_json::encode(views, kMaxBytes));
    has_changed_ = has_new_peak_ = false;
    written_at_ = now;
    cost_ = std::min<std::chrono::nanoseconds>(threads::time_worked() - began, kHighestCost);
  }

  std::chrono::nanoseconds read_at_{-kSteadyPeriod}, written_at_{}, cost_{};
  bool has_changed_ = false, has_new_peak_ = false;
  bool has_been_steady_ = false;  // since the last read
};

}  // namespace memwatch
