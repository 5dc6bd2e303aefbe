#include "core/ledger.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "core/events.h"
#include "timeline/nvtx.h"

namespace memwatch {
namespace {

// Never destroyed, like all of the shim's state: tensors are freed until the process is gone.
Ledger* const ledgers = new Ledger[1 + kMaxCudaDevices];

}  // namespace

Ledger& ledger_of(int device) noexcept { return ledgers[device - kCpu]; }

void Extremes::widen_to(const Extremes& other) noexcept {
  peak.allocated = std::max(peak.allocated, other.peak.allocated);
  peak.reserved = std::max(peak.reserved, other.peak.reserved);
  floor_allocated = std::min(floor_allocated, other.floor_allocated);
}

int64_t Ledger::set_cached_allocated(int64_t bytes, const void* block) noexcept {
  std::lock_guard guard(lock_);
  const int64_t change = bytes - std::exchange(cached_.allocated, bytes);
  block_will_change(block, change);
  now_.allocated += change;
  levels_have_changed();
  allocated_reported_ = true;
  return change;
}

void Ledger::rebase_cached_allocated(int64_t bytes) noexcept {
  std::lock_guard guard(lock_);
  cached_.allocated = bytes;
}

void Ledger::set_cached_reserved(int64_t bytes) noexcept {
  std::lock_guard guard(lock_);
  now_.reserved += bytes - cached_.reserved;
  cached_.reserved = bytes;
  levels_have_changed();
  reserved_reported_ = true;
}

void Ledger::begin_at(const Levels& now, int64_t torchs_peak_allocated) noexcept {
  std::lock_guard guard(lock_);
  if (!allocated_reported_) now_.allocated = cached_.allocated = now.allocated;
  if (!reserved_reported_) now_.reserved = cached_.reserved = now.reserved;
  find(kTorchWindow)->extremes.peak.allocated = torchs_peak_allocated;
  levels_have_changed();
  allocations_ = 0;  // a first report, with nothing to compare it to, passes for an allocation
}

void Ledger::add_direct(int64_t allocated_bytes, int64_t reserved_bytes,
                        const void* block) noexcept {
  std::lock_guard guard(lock_);
  block_will_change(block, allocated_bytes);
  now_.allocated += allocated_bytes;
  now_.reserved += reserved_bytes;
  levels_have_changed();
}

void Ledger::add_pool(Owner owner, int64_t bytes, int64_t released_bytes) noexcept {
  std::lock_guard guard(lock_);
  if (owner == Owner::kGraph) {
    graph_pool_bytes_ += bytes;
    graph_pool_released_bytes_ += released_bytes;
  } else {
    (owner == Owner::kUser ? user_pool_bytes_ : unknown_pool_bytes_) += bytes;
  }
  announce();
}

void Ledger::add_pool_request(Owner owner, int64_t bytes) noexcept {
  std::lock_guard guard(lock_);
  requested_in_pools_ += bytes;
  if (owner == Owner::kGraph) graph_pool_requested_bytes_ += bytes;
  if (owner == Owner::kUser) user_pool_requested_bytes_ += bytes;
}

void Ledger::count_oom(int64_t requested_bytes) noexcept {
  events::add_incident(events::Event::kOom, this - &ledger_of(0), requested_bytes);
  if (nvtx::is_on) nvtx::mark("out of memory");
  std::lock_guard guard(lock_);
  ++ooms_;
}

void Ledger::count_retries(int64_t count) noexcept {
  std::lock_guard guard(lock_);
  retries_ += count;
}

void Ledger::set_sampled(int64_t inactive_split_bytes, int64_t limit_bytes) noexcept {
  std::lock_guard guard(lock_);
  inactive_split_bytes_ = inactive_split_bytes;
  limit_bytes_ = limit_bytes;
}

Figures Ledger::read(WindowId id) noexcept {
  std::lock_guard guard(lock_);
  settle();
  return figures_of(find(id));
}

Figures Ledger::read(WindowId id, std::vector<Balance>& balances) {
  std::lock_guard guard(lock_);
  settle();
  balances = charges_.balances(now_.allocated);
  return figures_of(find(id));
}

WindowId Ledger::open_window(Figures& at_start) {
  std::lock_guard guard(lock_);
  settle();
  windows_.push_back({++last_id_, Extremes::at(now_)});
  at_start = figures_of(windows_.end() - 1);
  return last_id_;
}

Figures Ledger::close_window(WindowId id) noexcept {
  std::lock_guard guard(lock_);
  settle();
  const auto window = find(id);
  const Figures figures = figures_of(window);
  if (window != windows_.end()) windows_.erase(window);
  return figures;
}

void Ledger::restart_window(WindowId id) noexcept {
  std::lock_guard guard(lock_);
  settle();
  if (const auto window = find(id); window != windows_.end()) window->extremes = running_;
}

Tick Ledger::end_tick(Figures& figures, Details& details, std::vector<Balance>& balances) {
  std::lock_guard guard(lock_);
  if (is_charging) balances = charges_.balances(now_.allocated);
  settle();
  figures = figures_of(find(kLifetimeWindow));
  fill_details(details);
  return {std::exchange(find(kTickWindow)->extremes, running_),
          std::exchange(ticks_peak_outside_pools_, now_.allocated - requested_in_pools_),
          graph_pool_bytes_ + user_pool_bytes_ + unknown_pool_bytes_};
}

void Ledger::read_all(Figures& figures, Details& details, Floors::Table& floors) noexcept {
  std::lock_guard guard(lock_);
  settle();
  figures = figures_of(find(kLifetimeWindow));
  fill_details(details);
  floors_.fill(floors);
}

Account Ledger::account_of_block(const void* block) noexcept {
  std::lock_guard guard(lock_);
  return charges_.account_of_block(block);
}

void Ledger::set_watch(std::unique_ptr<Watch> watch) noexcept {
  std::lock_guard guard(lock_);
  watch_.swap(watch);
}

void Ledger::fill_details(Details& details) const noexcept {
  if (unknown_pool_bytes_ == 0) {
    details.graph_pool_requested_bytes = graph_pool_requested_bytes_;
    details.user_pool_bytes = user_pool_bytes_;
    details.user_pool_requested_bytes = user_pool_requested_bytes_;
  }
  details.inactive_split_bytes = inactive_split_bytes_;
  details.limit_bytes = limit_bytes_;
  details.alloc_retries = retries_;
}

inline void Ledger::block_will_change(const void* block, int64_t bytes) noexcept {
  if (bytes > 0) {
    ++allocations_;
    floors_.add(now_.allocated);
  }
  if (block != nullptr) follow_block(block, bytes);
}

[[gnu::noinline]] void Ledger::follow_block(const void* block, int64_t bytes) noexcept {
  charges_.change(block, bytes);
  if (watch_) try {
      watch_->change(block, bytes);
    } catch (const std::bad_alloc&) {
    }
}

void Ledger::announce_if_used() noexcept {
  std::lock_guard guard(lock_);
  if (is_used()) announce();
}

inline void Ledger::levels_have_changed() noexcept {
  running_.widen_to(Extremes::at(now_));
  ticks_peak_outside_pools_ =
      std::max(ticks_peak_outside_pools_, now_.allocated - requested_in_pools_);
  if (now_.reserved > 0) is_used_.store(true, std::memory_order_relaxed);
  constexpr auto relaxed = std::memory_order_relaxed;
  if ((events::is_on.load(relaxed) || nvtx::is_on.load(relaxed)) && is_used()) announce();
}

[[gnu::noinline]] void Ledger::announce() noexcept {
  const int device = this - &ledger_of(0);
  const events::Amounts amounts{now_.allocated, now_.reserved,
                                unknown_pool_bytes_ == 0 ? graph_pool_bytes_ : kUnknown};
  if (events::is_on) events::add_levels(device, amounts);
  if (nvtx::is_on) {
    const int64_t earlier_peak = find(kLifetimeWindow)->extremes.peak.allocated;
    nvtx::sample(device, amounts, std::max(earlier_peak, running_.peak.allocated));
  }
}

void Ledger::settle() noexcept {
  for (Window& window : windows_) window.extremes.widen_to(running_);
  running_ = Extremes::at(now_);
}

std::vector<Ledger::Window>::iterator Ledger::find(WindowId id) noexcept {
  return std::find_if(windows_.begin(), windows_.end(),
                      [id](const Window& window) { return window.id == id; });
}

Figures Ledger::figures_of(std::vector<Window>::const_iterator window) const noexcept {
  Figures figures;
  if (window == windows_.end()) return figures;
  figures.allocated_bytes = now_.allocated;
  figures.reserved_bytes = now_.reserved;
  figures.peak_allocated_bytes = window->extremes.peak.allocated;
  figures.peak_reserved_bytes = window->extremes.peak.reserved;
  if (unknown_pool_bytes_ == 0) figures.graph_pool_bytes = graph_pool_bytes_;
  figures.graph_pool_released_bytes = graph_pool_released_bytes_;
  figures.allocations = allocations_;
  figures.ooms = ooms_;
  return figures;
}

}  // namespace memwatch
