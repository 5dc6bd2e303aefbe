// One ledger for each memory space: its levels, their peaks, and its table of live blocks.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/fork.h"
#include "base/locks.h"
#include "base/rare_flag.h"
#include "core/backend.h"
#include "core/backlog.h"
#include "core/blocks.h"
#include "core/composition.h"
#include "core/floors.h"
#include "core/hooks.h"
#include "figures.h"  // generated from memwatch/_record/statistics.py

namespace memwatch {

// A window is a stretch of time with peaks of its own. Scopes open and close further ones.
using WindowId = int64_t;
constexpr WindowId kLifetimeWindow = 0;
constexpr WindowId kSnapshotWindow = 1;
constexpr WindowId kTorchWindow = 2;  // stands in for torch's own peaks where they are wrong
constexpr WindowId kTickWindow = 3;   // since the record was last written

struct Levels {
  int64_t allocated = 0;
  int64_t reserved = 0;
};

struct Extremes {
  Levels peak;
  int64_t floor_allocated = 0;

  static Extremes at(const Levels& now) noexcept { return {now, now.allocated}; }
  void widen_to(const Extremes& other) noexcept;
};

// The stretch since the record was last written.
struct Tick {
  Extremes extremes;
  int64_t peak_outside_pools;
  int64_t pool_bytes;  // at its end
};

// Whose a private pool is. One that is older than the shim may be anyone's.
enum class Owner { kGraph, kUser, kAnyone };

// Sees each block come and go, under the ledger's lock.
struct BlockObserver {
  virtual ~BlockObserver() = default;
  virtual void allocated(Block& block) = 0;
  // Of a block that was not listed, only the size is known.
  virtual void freed(const Block& block) = 0;
};

// What a change in the caching allocator's total is about.
enum class Subject {
  kUnlisted,
  kListed,
  kInPool,
  kCountedEarlier,  // a free that torch hears of after the ledger
};

inline Subject subject_of(const std::optional<Block>& block) noexcept {
  if (!block) return Subject::kUnlisted;
  return block->pool == kNoPool || block->is_older ? Subject::kListed : Subject::kInPool;
}

// An allocation updates one set of running extremes, however many windows are open. Every read
// hands them on to all the windows and starts them afresh.
//
// The ordinary reports wait in a backlog. Every other call enters that first, so none can tell.
class alignas(64) Ledger {
 public:
  // The totals of torch's caching allocator, as it reports them. Each returns the change.
  int64_t set_cached_allocated(int64_t bytes, Subject subject, Charge charge = {}) noexcept;
  int64_t set_cached_reserved(int64_t bytes) noexcept;
  // The quick way to give the allocated total, for a block that is in no pool and is not kept
  // whole. `freed` is then taken from the table, if it is there.
  int64_t report(int64_t bytes, Charge charge, const void* freed) noexcept;
  // Gives the totals that stood before the first report, unless a report has overtaken them.
  void begin_at(const Levels& now, int64_t torchs_peak_allocated) noexcept;
  // For a block of a pool that the job has freed, and of which torch will hear later.
  void count_free_early(const Block& block) noexcept;
  // For a block whose free, or whose allocation, was reported with no charge.
  void refund(const Block& block) noexcept;
  void charge_late(const void* address, Charge charge);
  // For a block whose purpose has come out since it was allocated.
  void move_to_site(const void* address, SiteId site);

  // The table of blocks, which by itself changes no level or balance. Listing returns false if the
  // address is listed already, or the host is out of memory.
  bool list(const void* address, const Block& block) noexcept;
  // The quick way, for a block in no pool.
  void list_packed(const void* address, int64_t size, Charge charge) noexcept;
  std::optional<Block> unlist(const void* address) noexcept;
  bool lists(const void* address) noexcept;
  bool keeps_whole(const void* address) noexcept;
  bool keeps_any_whole() const noexcept { return keeps_any_whole_.load(std::memory_order_relaxed); }
  Block block_at(const void* address) noexcept;  // an empty one if it is not listed

  // A block whose allocator reports no totals, which is always listed. With `was_reserved`, the
  // reserved bytes have it already. With `stays_reserved`, the caller sees to those later, as with
  // unreserve(). Freeing returns whether the block was listed.
  void allocate_direct(const void* address, int64_t bytes, Charge charge,
                       bool was_reserved = false) noexcept;
  bool free_direct(const void* address, bool stays_reserved) noexcept;
  // The same with `was_reserved`. It returns false, and changes nothing, if the reserved bytes must
  // be brought up to date first: they are too few, or a timeline shows each change.
  bool allocate_within_reserved(const void* address, int64_t bytes, Charge charge) noexcept;
  void unreserve(int64_t bytes) noexcept;

  // Parts of the reserved bytes. No owner's part is known while an unknown pool holds any.
  void add_pool(Owner owner, int64_t bytes, int64_t released_bytes) noexcept;
  void add_pool_request(Owner owner, int64_t bytes) noexcept;

  void count_oom() noexcept;
  void count_retries(int64_t count) noexcept;
  void set_sampled(int64_t inactive_split_bytes, int64_t limit_bytes) noexcept;

  // Each of these is one step with respect to allocations. All figures are kUnknown if there is no
  // such window.
  Figures read(WindowId id) noexcept;
  Figures read(WindowId id, Moment& sites);
  WindowId open_window(Figures& at_start);
  Figures close_window(WindowId id) noexcept;
  void restart_window(WindowId id) noexcept;
  // Gives the lifetime's figures, and all details but the recent ones.
  Tick end_tick(Figures& figures, Details& details);

  // The same figures and details, with the floors, and without ending the tick.
  void read_all(Figures& figures, Details& details, Floors::Table& floors) noexcept;

  Moment read_sites(Composition::View view);
  StepCurve read_curve();
  void enter_backlog() noexcept { const Guard guard(*this); }
  void end_step(bool was_counted) noexcept;
  template <class Action>
  auto with_composition(Action action) {
    const Guard guard(*this);
    return action(composition_);
  }

  void set_observer(std::unique_ptr<BlockObserver> observer) noexcept;
  // Calls `action` under the lock, with the table and the observer, which may be null.
  template <class Action>
  auto with_blocks(Action action) {
    const Guard guard(*this);
    const auto done = [this](Ledger*) { note_what_is_listed(); };
    const std::unique_ptr<Ledger, decltype(done)> on_return(this, done);
    return action(blocks_, observer_.get());
  }

  // Whether anything has ever been reserved, and so whether a GPU has a context.
  bool is_used() const noexcept { return is_used_.load(std::memory_order_relaxed); }
  // Tells a new listener to levels_changed where the levels stand.
  void announce_if_used() noexcept;

 private:
  struct Window {
    WindowId id;
    Extremes extremes;
  };

  // Holds the lock, with nothing left in the backlog.
  class Guard {
   public:
    explicit Guard(Ledger& ledger) noexcept : ledger_(ledger), lock_(ledger.lock_) {
      if (!ledger.backlog_.is_empty()) ledger.enter_reports();
    }
    ~Guard() { ledger_.decide_what_may_wait(); }

   private:
    Ledger& ledger_;
    const std::lock_guard<SpinLock<LockRank::kLedger>> lock_;
  };

  void enter_reports() noexcept;
  void enter(const Report& report) noexcept;
  void decide_what_may_wait() noexcept;
  void change_levels(int64_t allocated, int64_t reserved, Charge charge = {}) noexcept;
  void note_what_is_listed() noexcept {
    lists_any_.store(blocks_.size() != 0, std::memory_order_relaxed);
    keeps_any_whole_.store(blocks_.has_any_whole(), std::memory_order_relaxed);
  }
  bool add_packed(const void* address, int64_t size, Charge charge) noexcept;
  bool add_to_table(const void* address, Block block) noexcept;
  std::optional<Block> take_from_table(const void* address) noexcept;
  bool free_unusual_block(const void* address, bool stays_reserved) noexcept;
  void tell_of_free(const Block& block) noexcept;
  void fill_details(Details& details) const noexcept;
  void note_first_use() noexcept;
  void announce() noexcept;
  void settle() noexcept;
  std::vector<Window>::iterator find(WindowId id) noexcept;
  Figures figures_of(std::vector<Window>::const_iterator window) const noexcept;

  static const ForkHandler fork_handler;

  // A report touches only the members up to cached_, which share a line of the CPU's cache.
  Backlog backlog_;
  SpinLock<LockRank::kLedger> lock_;
  std::atomic<bool> lists_any_{false}, keeps_any_whole_{false};
  std::atomic<bool> is_used_{false};
  bool allocated_reported_ = false;
  bool reserved_reported_ = false;
  int64_t highest_total_to_wait_ = -1;  // a report of a higher total is entered at once
  Levels cached_;                       // the backlog's reports included
  Levels now_;
  Extremes running_;
  int64_t allocated_in_pools_ = 0;
  int64_t ticks_peak_outside_pools_ = 0;
  int64_t allocations_ = 0;
  int64_t ooms_ = 0;
  int64_t graph_pool_bytes_ = 0;
  int64_t graph_pool_released_bytes_ = 0;
  int64_t graph_pool_requested_bytes_ = 0;
  int64_t user_pool_bytes_ = 0;
  int64_t user_pool_requested_bytes_ = 0;
  int64_t unknown_pool_bytes_ = 0;
  int64_t retries_ = 0;
  int64_t inactive_split_bytes_ = kUnknown;
  int64_t limit_bytes_ = kUnknown;
  std::unique_ptr<BlockObserver> observer_;
  BlockTable blocks_;
  Composition composition_;
  WindowId last_id_ = kTickWindow;
  std::vector<Window> windows_{
      {kLifetimeWindow, {}}, {kSnapshotWindow, {}}, {kTorchWindow, {}}, {kTickWindow, {}}};
  Floors floors_;
};

Ledger& ledger_of(int space) noexcept;
// For a reader of figures.
inline Ledger& current_ledger_of(int space) {
  backend_of(space).catch_up();
  return ledger_of(space);
}
inline std::atomic<int> highest_used_space{-1};

template <class Action>
void for_each_ledger(Action action) {
  for (int space = -kMaxHostSpaces; space < kMaxDevices; ++space) action(ledger_of(space));
}

// Quicker, since most ledgers are never used.
template <class Action>
void for_each_used_ledger(Action action) {
  for (int space = -kMaxHostSpaces; space <= highest_used_space; ++space) {
    if (ledger_of(space).is_used()) action(ledger_of(space));
  }
}

// Ends the step in every ledger. See Steps::end().
void finish_step(int64_t finished, bool was_counted) noexcept;
// From now on, `listener` hears of each change in any ledger's levels as it happens.
void follow_levels(decltype(Hooks::levels_changed)::Function listener) noexcept;

// All figures are unknown once the job has put in an allocator of its own.
inline Figures if_trustworthy(int space, const Figures& figures) noexcept {
  return backend_of(space).is_displaced() ? Figures() : figures;
}

// Published with the figures, since a job can change it as it runs.
inline std::atomic<bool> caching_is_off{false};

// Whether the ledgers have observers. Every block is listed while they do.
inline RareFlag is_observed;

}  // namespace memwatch
