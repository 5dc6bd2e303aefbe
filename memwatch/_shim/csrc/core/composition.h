// What each site holds on one device, now and at the peak. Its ledger's lock guards it.
//
// A new peak only counts an epoch up. A site saves what it held when it first changes in a later
// epoch, and until then what it holds now is what it held at the peak.
#pragma once

#include <time.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <utility>
#include <vector>

#include "core/charge.h"
#include "core/steps.h"

namespace memwatch {

struct Usage {
  int64_t bytes = 0;
  int64_t sampled_bytes = 0;  // an estimate of more
  int64_t count = 0;

  int64_t total() const noexcept { return bytes + sampled_bytes; }
};

// A device at one instant.
struct Moment {
  int64_t total_bytes = 0;
  int64_t unix_ns = 0;
  int64_t step = 0;       // the optimizer step that was under way, or came next
  SiteId site = kNoSite;  // of the latest allocation that had one
  std::vector<std::pair<SiteId, Usage>> sites{};
  BatchBytes batch{};
};

class Composition {
 public:
  enum View { kNow, kSnapshotPeak, kLifetimePeak, kEverAllocated, kFloors };

  // The one call that needs no lock. Memory that has been freed meanwhile may be prefetched too.
  void prefetch(SiteId site) const noexcept {
    const uintptr_t first = first_entry_.load(std::memory_order_relaxed);
    __builtin_prefetch(reinterpret_cast<void*>(first + site * sizeof(Entry)), 1);
  }

  // `bytes` is negative for a free.
  void add(Charge charge, int64_t bytes) noexcept {
    if (charge.site >= entries_.size() && !make_room(charge.site)) return;
    Entry& entry = entries_[charge.site];
    if (std::exchange(entry.epoch, epoch_) != epoch_) entry.at_peak = entry.now;
    int64_t count = bytes > 0 ? 1 : -1;
    if (charge.is_sampled && bytes != 0 && std::abs(bytes) < kSamplingBytes) {
      entry.now.samples += count;
      bytes = std::exchange(count, kSamplingBytes / bytes) * kSamplingBytes;
    } else {
      entry.now.bytes += bytes;
    }
    entry.now.count += count;
    if (bytes > 0) {
      entry.ever_bytes += bytes, entry.ever_count += count;
      latest_ = charge.site;
    } else {
      entry.floor_bytes = std::min(entry.floor_bytes, entry.now.usage().total());
    }
  }

  void note_level(int64_t allocated_bytes) noexcept {
    if (allocated_bytes > peak_.total_bytes) set_peak(allocated_bytes);
  }

  void restart_snapshot_peak(int64_t allocated_bytes) noexcept {
    try {
      if (peak_.total_bytes > earlier_peak_.total_bytes) earlier_peak_ = read(kSnapshotPeak, 0);
    } catch (const std::bad_alloc&) {
    }
    set_peak(allocated_bytes);
  }

  bool holds_any(SiteId site) const noexcept {
    return site < entries_.size() && entries_[site].now.usage().total() > 0;
  }

  // The floors are each site's lowest bytes since they were last read.
  Moment read(View view, int64_t allocated_bytes) {
    if (view == kLifetimePeak && earlier_peak_.total_bytes >= peak_.total_bytes)
      return earlier_peak_;
    const bool is_peak = view == kSnapshotPeak || view == kLifetimePeak;
    Moment moment = is_peak ? peak_ : now(allocated_bytes);
    for (size_t site = 0; site < entries_.size(); ++site) {
      Entry& entry = entries_[site];
      Usage usage = (is_peak && entry.epoch == epoch_ ? entry.at_peak : entry.now).usage();
      if (view == kEverAllocated) usage = {entry.ever_bytes, 0, entry.ever_count};
      if (view == kFloors) usage = {std::exchange(entry.floor_bytes, entry.now.usage().total())};
      if (usage.total() > 0) moment.sites.emplace_back(site, usage);
    }
    return moment;
  }

 private:
  struct Held {
    int64_t bytes = 0;
    int32_t samples = 0, count = 0;

    Usage usage() const noexcept { return {bytes, samples * kSamplingBytes, count}; }
  };
  struct alignas(64) Entry {  // one line of the CPU's cache
    uint64_t epoch = 0;
    Held now, at_peak;
    int64_t floor_bytes = 0, ever_bytes = 0, ever_count = 0;
  };

  // The coarse clock is read with no system call, whatever the machine's clock source.
  Moment now(int64_t allocated_bytes) const noexcept {
    timespec time;
    clock_gettime(CLOCK_REALTIME_COARSE, &time);
    return {allocated_bytes, time.tv_sec * 1'000'000'000 + time.tv_nsec,
            finished_steps.load(std::memory_order_relaxed) + 1, latest_};
  }

  [[gnu::noinline]] void set_peak(int64_t allocated_bytes) noexcept {
    ++epoch_;
    peak_ = now(allocated_bytes);
  }

  [[gnu::noinline]] bool make_room(SiteId site) noexcept try {
    size_t room = 256;
    while (room <= site) room *= 2;
    entries_.reserve(room);
    entries_.resize(site + 1);
    first_entry_ = reinterpret_cast<uintptr_t>(entries_.data());
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  std::vector<Entry> entries_;
  std::atomic<uintptr_t> first_entry_{0};
  uint64_t epoch_ = 1;
  SiteId latest_ = kNoSite;
  Moment peak_;          // the snapshot's, without its sites
  Moment earlier_peak_;  // the highest from before the snapshot's was restarted
};

}  // namespace memwatch
