// The counting core: one ledger for each device, CPU or CUDA.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/locks.h"
#include "core/blocks.h"
#include "core/floors.h"
#include "diagnostics/watch.h"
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

// An allocation updates one set of running extremes, however many windows are open. Every read
// hands them on to all the windows and starts them afresh.
//
// Lock order: only the event queue's comes after the ledger's. Nothing else is called under it but
// malloc and NVTX.
class alignas(64) Ledger {
 public:
  // The totals of torch's caching allocator, as it reports them after each change. `block` is
  // the one that was allocated or freed, if that is known. Returns the change.
  int64_t set_cached_allocated(int64_t bytes, const void* block) noexcept;
  // For a change that has been counted already.
  void rebase_cached_allocated(int64_t bytes) noexcept;
  void set_cached_reserved(int64_t bytes) noexcept;
  // Gives the totals that stood before the first report, unless a report has overtaken them.
  void begin_at(const Levels& now, int64_t torchs_peak_allocated) noexcept;

  // Memory that has no cache behind it. Negative to free.
  void add_direct(int64_t allocated_bytes, int64_t reserved_bytes, const void* block) noexcept;

  // Parts of the reserved bytes. No owner's part is known while an unknown pool holds any.
  void add_pool(Owner owner, int64_t bytes, int64_t released_bytes) noexcept;
  void add_pool_request(Owner owner, int64_t bytes) noexcept;

  void count_oom(int64_t requested_bytes) noexcept;
  void count_retries(int64_t count) noexcept;
  void set_sampled(int64_t inactive_split_bytes, int64_t limit_bytes) noexcept;

  // Each of these is one step with respect to allocations. All figures are kUnknown if there is no
  // such window.
  Figures read(WindowId id) noexcept;
  Figures read(WindowId id, std::vector<Balance>& balances);
  WindowId open_window(Figures& at_start);
  Figures close_window(WindowId id) noexcept;
  void restart_window(WindowId id) noexcept;
  // Gives the lifetime's figures, and all details but the recent ones.
  Tick end_tick(Figures& figures, Details& details, std::vector<Balance>& balances);

  // The same figures and details, with the floors, and without ending the tick.
  void read_all(Figures& figures, Details& details, Floors::Table& floors) noexcept;
  Account account_of_block(const void* block) noexcept;

  void set_watch(std::unique_ptr<Watch> watch) noexcept;
  // Calls `action` under the lock, if there is a watch.
  template <class Action>
  void with_watch(Action action) {
    std::lock_guard guard(lock_);
    if (watch_) action(*watch_);
  }

  // Whether anything has ever been reserved, and so whether a GPU has a context.
  bool is_used() const noexcept { return is_used_.load(std::memory_order_relaxed); }
  // Tells a timeline that has just begun where the levels stand.
  void announce_if_used() noexcept;

  SpinLock& lock_for_fork() noexcept { return lock_; }

 private:
  struct Window {
    WindowId id;
    Extremes extremes;
  };

  void block_will_change(const void* block, int64_t bytes) noexcept;
  void follow_block(const void* block, int64_t bytes) noexcept;
  void fill_details(Details& details) const noexcept;
  void levels_have_changed() noexcept;
  void announce() noexcept;
  void settle() noexcept;
  std::vector<Window>::iterator find(WindowId id) noexcept;
  Figures figures_of(std::vector<Window>::const_iterator window) const noexcept;

  SpinLock lock_;
  std::atomic<bool> is_used_{false};
  bool allocated_reported_ = false;
  bool reserved_reported_ = false;
  Levels now_;
  Extremes running_;
  Levels cached_;
  int64_t requested_in_pools_ = 0;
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
  Charges charges_;
  std::unique_ptr<Watch> watch_;
  WindowId last_id_ = kTickWindow;
  std::vector<Window> windows_{
      {kLifetimeWindow, {}}, {kSnapshotWindow, {}}, {kTorchWindow, {}}, {kTickWindow, {}}};
  Floors floors_;
};

// Devices are numbered as CUDA numbers them, with -1 for the CPU.
constexpr int kCpu = -1;
constexpr int kMaxCudaDevices = 128;

Ledger& ledger_of(int device) noexcept;

inline std::string device_name(int device) {
  return device == kCpu ? "cpu" : "cuda:" + std::to_string(device);
}

}  // namespace memwatch
