// The part of a record that the shim keeps rewriting. docs/record-format.md describes the bytes.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "base/own_file.h"
#include "record/profile_file.h"

namespace memwatch {

// All calls, on any record, must be made under one lock.
class RecordFile {
 public:
  enum Occasion { kTick, kUrgent, kFirst, kLast };
  static constexpr std::chrono::milliseconds kTickPeriod{50}, kSteadyTickPeriod{250};

  // `offset` is where the description ends.
  RecordFile(int descriptor, int64_t offset, std::vector<int> devices);

  // Returns null, or why the record can no longer be written.
  const char* write(Occasion occasion) noexcept;

  // From the last tick to the next.
  std::chrono::milliseconds tick_period() const noexcept {
    return is_steady_ ? kSteadyTickPeriod : kTickPeriod;
  }

  // Whether its owner or root has made the file executable since the last call, which is how
  // `memwatch holders` asks. The kernel lets nobody else.
  bool take_question() noexcept;

  // What the process has done so far outlives a record, which is replaced when it learns its rank.
  static void set_paths(std::string cgroup, FilePlace profile);
  static void forget_parents_past();

 private:
  void note_tick() noexcept;
  size_t section_bytes() const;
  void write_profile(Occasion occasion);
  int64_t history_offset(size_t series) const;
  void write_host(uint32_t unix_seconds, Occasion occasion);

  OwnFile file_;
  const int64_t offset_;
  const std::vector<int> devices_;
  // As of the last tick.
  int64_t allocations_ = 0, sum_of_highs_ = 0;
  bool is_steady_ = false;
};

}  // namespace memwatch
