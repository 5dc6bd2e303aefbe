// What each site holds in one memory space: now, at the peak, and at its own highs. The ledger's
// lock guards it, and time goes by the ledger's count of allocations.
//
// A new peak only counts an epoch up. A site saves what it held when it first changes in a later
// epoch, and until then what it holds now is what it held at the peak.
#pragma once

#include <vector>

#include "base/branches.h"
#include "core/charge.h"
#include "core/step_trace.h"
#include "core/steps.h"

namespace memwatch {

// A site held more bytes at this time than ever before.
struct High {
  int64_t allocations = 0, step = 0, bytes = 0;
};

struct SiteUsage {
  SiteId site;
  int64_t bytes = 0;
  int64_t sampled_bytes = 0;  // an estimate of further bytes
  int64_t count = 0;
  int64_t earlier_bytes = 0;  // the part of the total that earlier steps have left
  std::vector<High> highs{};  // only in the view kHighs, the oldest first

  int64_t total() const noexcept { return bytes + sampled_bytes; }
};

// A memory space at one instant.
struct Moment {
  int64_t total_bytes = 0;
  int64_t allocations = 0;
  int64_t unix_ns = 0;
  int64_t step = 0;        // the one that was under way, or came next
  int64_t step_start = 0;  // the count of allocations when that step began
  SiteId site = kNoSite;   // of the latest allocation that had one
  std::vector<SiteUsage> sites{};
  BatchBytes batch{};
};

class Composition {
 public:
  enum View { kNow, kSnapshotPeak, kLifetimePeak, kEverAllocated, kHighs };

  void prefetch(SiteId site) const noexcept {
    if (site < entries_.size()) __builtin_prefetch(&entries_[site], 1);
  }

  // `level` is the allocated bytes with the new block.
  void allocate(Charge charge, int64_t bytes, int64_t allocations, int64_t level) noexcept;
  void free(Charge charge, int64_t bytes) noexcept;
  // A live block goes to another site, also in the peaks that the block has lived through.
  void move(Charge charge, int64_t bytes, SiteId to) noexcept;
  // Call when a site's kind has changed.
  void update_scaling(SiteId site) noexcept;

  void note_level(int64_t allocated_bytes, int64_t allocations) noexcept {
    if (unlikely(is_tracing_)) trace_level(allocated_bytes, allocations);
    if (unlikely(allocated_bytes > peak_.total_bytes)) set_peak(allocated_bytes, allocations);
  }
  int64_t snapshot_peak_bytes() const noexcept { return peak_.total_bytes; }
  void restart_snapshot_peak(int64_t allocated_bytes, int64_t allocations) noexcept;
  // A leak that has filled the memory may be cleared and start again, below its old high. So each
  // site that has fallen far by its next allocation forgets its highs.
  void note_oom() noexcept;
  void end_step(int64_t allocated_bytes, int64_t allocations, bool was_counted) noexcept;

  bool holds_any_from_this_step(SiteId site) const noexcept {
    return last_birth(site) > steps_.ends()[0] && entries_[site].now.fresh_bytes > 0;
  }
  // The count of allocations when the site last allocated.
  int64_t last_birth(SiteId site) const noexcept {
    return site < entries_.size() ? entries_[site].now.last_birth : 0;
  }
  Steps::Ends step_ends() const noexcept { return steps_.ends(); }
  Moment read(View view, int64_t allocated_bytes, int64_t allocations) const;
  // Of the highest step that has been followed. It has no points if there is none.
  StepCurve read_curve();

 private:
  struct Held {
    int64_t bytes = 0;
    int32_t samples = 0, count = 0;
    int64_t last_birth = 0;
    int64_t fresh_bytes = 0;  // of the blocks from the step in which last_birth was

    int64_t total() const noexcept { return bytes + samples * kSamplingBytes; }
    // `sign` is 1 or -1. Returns how many blocks this one stands for.
    int add(Charge charge, int64_t size, int sign) noexcept;
  };

  // All that a step like the last one touches, in one line of the CPU's cache.
  struct alignas(64) Entry {
    Held now;
    int64_t highest_bytes = 0;
    int64_t ever_bytes = 0, ever_count = 0;
    uint32_t epoch = 0;
    bool scales = false;  // with the batch
    // Under which the step's trace counts the site. It can lag behind the site's own kind.
    sites::Kind traced_kind = sites::Kind::kOther;
  };

  struct Past {
    Held at_peak;
    High latest;
    uint32_t rose_on = 0;     // the thread
    std::vector<High> highs;  // the earlier ones, each at least a sixteenth above the one before
  };

  Entry* entry_to_change(SiteId site) noexcept;
  bool make_room(SiteId site) noexcept;
  void note_high(Charge charge, const Held& before) noexcept;
  void set_peak(int64_t allocated_bytes, int64_t allocations) noexcept;
  Moment now(int64_t allocated_bytes, int64_t allocations) const noexcept;

  void start_tracing(int64_t allocated_bytes, int64_t allocations,
                     bool is_at_a_steps_start) noexcept;
  void finish_tracing(int64_t step, bool is_at_a_steps_end) noexcept;
  void trace_level(int64_t allocated_bytes, int64_t allocations) noexcept;
  // Call before the site's entry changes.
  void trace_change(SiteId site, int64_t bytes, bool is_from_this_step) noexcept;
  void update_traced_kind(SiteId site) noexcept;
  void add_by_kind(BytesByKind& kinds, const Entry& entry, int sign) const noexcept;

  std::vector<Entry> entries_;
  uint32_t epoch_ = 1;
  SiteId latest_ = kNoSite;
  bool is_tracing_ = false;
  int64_t scaling_bytes_ = 0;
  Steps steps_;
  Moment peak_;          // the snapshot's, without its sites
  Moment earlier_peak_;  // the highest from before the snapshot's was restarted
  std::vector<Past> pasts_;
  StepTrace trace_;
};

}  // namespace memwatch
