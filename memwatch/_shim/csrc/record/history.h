// One series of the record's history: a ring of seconds, then a ring of minutes.
#pragma once

#include <array>
#include <string>
#include <utility>

#include "base/own_file.h"
#include "record/checked_bytes.h"

namespace memwatch {

class History {
 public:
  // Over a stretch, the first keeps its lowest and the others their highest.
  using Values = std::array<int64_t, 4>;

  // As in memwatch/_record/history.py.
  static constexpr size_t kSampleBytes = 40, kSeconds = 900, kMinutes = 1500;
  static constexpr size_t kBytes = kSampleBytes * (kSeconds + kMinutes);

  // The newest samples are written as each second ends, and at once if it `is_urgent`. A write that
  // fails, as on a full disk, costs only that sample.
  void add(uint32_t unix_seconds, const Values& values, bool is_urgent, const OwnFile& file,
           int64_t offset) {
    const bool is_new_second = unix_seconds != rings_[0].stretch;
    for (Ring& ring : rings_) {
      if (is_new_second) ring.write_newest(file, offset);
      const bool is_first = ring.samples.empty();
      ring.add(unix_seconds, values);
      if (is_urgent || is_first) ring.write_newest(file, offset);
    }
  }

  // For a file that replaces another.
  void write_all(const OwnFile& file, int64_t offset) const {
    for (const Ring& ring : rings_) file.write(ring.samples, offset + ring.start);
  }

 private:
  struct Ring {
    uint32_t step_seconds;
    size_t room;
    size_t start;
    std::string samples{};
    size_t place = 0;
    uint32_t stretch = 0;
    Values newest{};

    void add(uint32_t unix_seconds, const Values& values) {
      if (std::exchange(stretch, unix_seconds / step_seconds) != unix_seconds / step_seconds) {
        place = samples.empty() ? 0 : (place + kSampleBytes) % (room * kSampleBytes);
        samples.resize(std::max(samples.size(), place + kSampleBytes));
        newest = values;
      }
      newest[0] = std::min(newest[0], values[0]);
      for (size_t i = 1; i < values.size(); ++i) newest[i] = std::max(newest[i], values[i]);
    }

    void write_newest(const OwnFile& file, int64_t offset) {
      if (samples.empty()) return;
      CheckedBytes sample;
      sample.add<uint32_t>(stretch * step_seconds);
      sample.add(newest);
      samples.replace(place, kSampleBytes, sample.sealed());
      file.write(std::string_view(samples).substr(place, kSampleBytes), offset + start + place);
    }
  };

  std::array<Ring, 2> rings_{Ring{1, kSeconds, 0}, Ring{60, kMinutes, kSeconds* kSampleBytes}};
};

}  // namespace memwatch
