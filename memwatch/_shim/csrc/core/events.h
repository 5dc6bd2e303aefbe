// The bounded queue between what happens in the job and the thread that writes timelines.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/hooks.h"
#include "core/labels.h"

namespace memwatch::events {

// Spans nest within a track.
struct Track {
  enum Kind : uint32_t { kMainThread, kAutograd, kThread, kScopes, kGpu } kind;
  uint32_t number;

  uint64_t key() const { return uint64_t{kind} << 32 | number; }
};

struct Event {
  enum Kind : uint8_t {
    kLevels,
    kBegin,
    kEnd,
    kEndAfterDrops,
    kMark,
    kPoolRelease,
    kOom,
    kHostPart,  // whose `device` is a host_spaces::Part
  } kind;
  Phase phase = Phase::kNone;
  int16_t device = 0;
  Label label = kNoModule;  // for a mark, its place in the batch's texts
  Track track{};
  int64_t time_ns = 0;
  Amounts amounts{};  // a release, an OOM or a part has its size in `allocated`
};

struct Batch {
  std::vector<Event> events;
  std::vector<std::string> texts;
  int64_t dropped = 0;
};

inline std::atomic<bool> is_on{false};

int64_t now_ns() noexcept;

// Throws if there is no memory for the queue.
void open();
void close() noexcept;

// None of these waits or makes a system call. The first may be called under a ledger's lock.
void add_levels(int device, const Amounts& amounts) noexcept;
// Returns false if the span was dropped, in which case its end must not be added.
bool add_begin(Track track, Label label, Phase phase) noexcept;
void add_end(Track track) noexcept;
void add_mark(std::string_view text) noexcept;
void add_incident(Event::Kind kind, int device, int64_t bytes) noexcept;
// The starts and ends of spans on the GPU, which have their own times.
void add_timed(const std::vector<Event>& timed);
void count_dropped(int64_t count) noexcept;

// Swaps all that has been added with `batch`, whose memory is used again.
void take(Batch& batch);

}  // namespace memwatch::events
