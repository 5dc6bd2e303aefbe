#include "core/events.h"

#include <time.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/fork.h"

namespace memwatch::events {
namespace {

// A tenth of a second of the fastest allocation loop, with room to spare: 12 MiB, if all is
// touched.
constexpr size_t kCapacity = 1 << 18;
// For the ends of spans that have begun.
constexpr size_t kReserve = 1 << 12;
constexpr size_t kMaxTexts = 1 << 12;

// What is kept of a device's levels while the queue is full, so that no spike is lost.
struct Overflow {
  Event highest;
  Event last;
};

struct Queue {
  SpinLock<LockRank::kEvents> lock;
  Batch batch;
  std::map<int, Overflow> overflow;

  std::map<uint32_t, int> dropped_depths;  // by GPU track

  bool has_room() const { return batch.events.size() + kReserve < batch.events.capacity(); }
};
Queue& queue = *new Queue;

const ForkHandler fork_handler(
    LockRank::kEvents, [] { queue.lock.lock(); },
    [](bool in_child) {
      if (in_child) is_on = false;
      queue.lock.unlock();
    });

// The time is read under the lock, so that the queue is in order.
[[gnu::always_inline]] inline bool push(const Event& event, bool may_use_reserve = false) noexcept {
  auto& queued = queue.batch.events;
  if (!(may_use_reserve ? queued.size() < queued.capacity() : queue.has_room())) {
    ++queue.batch.dropped;
    return false;
  }
  queued.push_back(event);
  queued.back().time_ns = now_ns();
  // Or the next lock to be taken would wait for that store to come from memory.
  __builtin_prefetch(queued.data() + std::min(queued.size() + 4, queued.capacity()), 1);
  return true;
}

}  // namespace

int64_t now_ns() noexcept {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

void open() {
  Batch fresh;
  take(fresh);
  is_on = true;
}

void close() noexcept {
  is_on = false;
  Batch empty;
  std::lock_guard guard(queue.lock);
  std::swap(queue.batch, empty);
}

void add_levels(int device, const Amounts& amounts) noexcept try {
  Event event{Event::kLevels, Phase::kNone, static_cast<int16_t>(device), 0, {}, 0, amounts};
  std::lock_guard guard(queue.lock);
  if (push(event)) return;
  event.time_ns = now_ns();
  auto& [highest, last] = queue.overflow.try_emplace(device, Overflow{event, event}).first->second;
  last = event;
  if (amounts.allocated > highest.amounts.allocated) highest.time_ns = event.time_ns;
  highest.amounts = {std::max(highest.amounts.allocated, amounts.allocated),
                     std::max(highest.amounts.reserved, amounts.reserved),
                     std::max(highest.amounts.graph_pools, amounts.graph_pools)};
} catch (const std::bad_alloc&) {
}

bool add_begin(Track track, Label label, Phase phase) noexcept {
  std::lock_guard guard(queue.lock);
  return push({Event::kBegin, phase, 0, label, track});
}

void add_end(Track track) noexcept {
  std::lock_guard guard(queue.lock);
  const auto kind = queue.overflow.empty() ? Event::kEnd : Event::kEndAfterDrops;
  push({kind, Phase::kNone, 0, 0, track}, /*may_use_reserve=*/true);
}

void add_mark(std::string_view text) noexcept try {
  std::string copy(text);
  std::lock_guard guard(queue.lock);
  auto& texts = queue.batch.texts;
  if (texts.size() == kMaxTexts) {
    ++queue.batch.dropped;
    return;
  }
  texts.push_back(std::move(copy));
  push({Event::kMark, Phase::kNone, 0, static_cast<Label>(texts.size() - 1)});
} catch (const std::bad_alloc&) {
  count_dropped(1);
}

void add_incident(Event::Kind kind, int device, int64_t bytes) noexcept {
  if (!is_on.load(std::memory_order_relaxed)) return;
  std::lock_guard guard(queue.lock);
  push({kind, Phase::kNone, static_cast<int16_t>(device), 0, {}, 0, {bytes, 0, 0}});
}

void add_timed(const std::vector<Event>& timed) {
  std::lock_guard guard(queue.lock);
  // What the drop of a span's start leaves out is the span, with all that is within it.
  for (const Event& event : timed) {
    int& dropped_depth = queue.dropped_depths[event.track.number];
    const bool is_begin = event.kind == Event::kBegin;
    auto& queued = queue.batch.events;
    if (dropped_depth == 0 && (is_begin ? queue.has_room() : queued.size() < queued.capacity())) {
      queued.push_back(event);
    } else {
      ++queue.batch.dropped;
      dropped_depth = std::max(0, dropped_depth + (is_begin ? 1 : -1));
    }
  }
}

void count_dropped(int64_t count) noexcept {
  std::lock_guard guard(queue.lock);
  queue.batch.dropped += count;
}

void take(Batch& batch) {
  batch.events.clear();
  batch.events.reserve(kCapacity);
  batch.texts.clear();
  batch.dropped = 0;
  std::map<int, Overflow> overflow;
  {
    std::lock_guard guard(queue.lock);
    std::swap(queue.batch, batch);
    std::swap(queue.overflow, overflow);
  }
  for (const auto& [device, kept] : overflow) {
    batch.events.insert(batch.events.end(), {kept.highest, kept.last});
  }
}

}  // namespace memwatch::events
