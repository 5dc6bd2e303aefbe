#include "core/ledger.h"

#include <algorithm>
#include <utility>

namespace memwatch {
namespace {

// Never destroyed, like all of the shim's state: tensors are freed until the process is gone.
Ledger* const ledgers = new Ledger[kMaxHostSpaces + kMaxDevices];

}  // namespace

Ledger& ledger_of(int space) noexcept { return ledgers[kMaxHostSpaces + space]; }

void finish_step(int64_t finished, bool was_counted) noexcept {
  for_each_used_ledger([](Ledger& ledger) { ledger.enter_backlog(); });  // while it is that step
  finished_steps = finished;
  for_each_used_ledger([&](Ledger& ledger) { ledger.end_step(was_counted); });
}

void follow_levels(decltype(Hooks::levels_changed)::Function listener) noexcept {
  hooks.levels_changed.set(listener);
  for_each_ledger([](Ledger& ledger) { ledger.enter_backlog(); });  // after which none keeps any
}

void Extremes::widen_to(const Extremes& other) noexcept {
  peak.allocated = std::max(peak.allocated, other.peak.allocated);
  peak.reserved = std::max(peak.reserved, other.peak.reserved);
  floor_allocated = std::min(floor_allocated, other.floor_allocated);
}

const ForkHandler Ledger::fork_handler(
    LockRank::kLedger, [] { for_each_ledger([](Ledger& ledger) { ledger.lock_.lock(); }); },
    [](bool) { for_each_ledger([](Ledger& ledger) { ledger.lock_.unlock(); }); });

int64_t Ledger::set_cached_allocated(int64_t bytes, Subject subject, Charge charge) noexcept {
  const Guard guard(*this);
  const int64_t change = bytes - std::exchange(cached_.allocated, bytes);
  allocated_reported_ = true;
  if (unlikely(subject == Subject::kCountedEarlier)) return change;
  if (unlikely(subject == Subject::kInPool)) allocated_in_pools_ += change;
  if (unlikely(observer_ && subject == Subject::kUnlisted && change < 0)) tell_of_free({-change});
  change_levels(change, 0, charge);
  return change;
}

int64_t Ledger::report(int64_t bytes, Charge charge, const void* freed) noexcept {
  std::lock_guard guard(lock_);
  const int64_t change = bytes - std::exchange(cached_.allocated, bytes);
  backlog_.add(change, freed, charge, /*is_listing=*/false);
  if (unlikely(backlog_.is_full() | (bytes > highest_total_to_wait_))) enter_reports();
  return change;
}

[[gnu::noinline, gnu::flatten]] void Ledger::enter_reports() noexcept {
  for (const Report& report : backlog_) {
    blocks_.packed.prefetch(report.address);
    composition_.prefetch(report.site);
  }
  for (const Report& report : backlog_) enter(report);
  backlog_.clear();
  allocated_reported_ = true;
  decide_what_may_wait();
}

void Ledger::enter(const Report& report) noexcept {
  Charge charge = report.charge();
  if (report.is_listing) {
    charge.birth = allocations_;
    if (likely(add_packed(report.address, report.bytes, charge))) return;
    const Block block{report.bytes, report.bytes, charge};
    if (!blocks_.has(report.address)) add_to_table(report.address, block);
    return;
  }
  if (report.bytes < 0) {
    charge = {};
    PackedBlock* const packed = blocks_.packed.find(report.address);
    if (likely(packed != nullptr && !observer_)) {
      charge = packed->charge();
      blocks_.packed.erase(packed);
    } else if (unlikely(observer_ || blocks_.has_any_whole())) {
      // Another thread may have had the block kept whole since its deleter looked.
      const auto block = take_from_table(report.address);
      if (block) charge = block->charge;
      if (!block && observer_) tell_of_free({-report.bytes});
    }
  }
  change_levels(report.bytes, 0, charge);
}

// A new peak is given the time, and an observer or a timeline must see each change as it happens.
void Ledger::decide_what_may_wait() noexcept {
  const int64_t room_below_peak = composition_.snapshot_peak_bytes() - now_.allocated;
  const bool is_watched = observer_ || hooks.levels_changed;
  highest_total_to_wait_ = is_watched ? -1 : cached_.allocated + room_below_peak;
}

int64_t Ledger::set_cached_reserved(int64_t bytes) noexcept {
  const Guard guard(*this);
  const int64_t change = bytes - std::exchange(cached_.reserved, bytes);
  reserved_reported_ = true;
  change_levels(0, change);
  return change;
}

void Ledger::begin_at(const Levels& now, int64_t torchs_peak_allocated) noexcept {
  const Guard guard(*this);
  if (!allocated_reported_) now_.allocated = cached_.allocated = now.allocated;
  if (!reserved_reported_) now_.reserved = cached_.reserved = now.reserved;
  find(kTorchWindow)->extremes.peak.allocated = torchs_peak_allocated;
  change_levels(0, 0);
  allocations_ = 0;  // a first report, with nothing to compare it to, passes for an allocation
}

void Ledger::count_free_early(const Block& block) noexcept {
  const Guard guard(*this);
  allocated_in_pools_ -= block.size;
  change_levels(-block.size, 0, block.charge);
}

void Ledger::refund(const Block& block) noexcept {
  const Guard guard(*this);
  if (block.charge) composition_.free(block.charge, block.size);
}

void Ledger::charge_late(const void* address, Charge charge) {
  const Guard guard(*this);
  Block* const block = blocks_.find(address);
  if (block != nullptr && charge && !block->charge) {
    block->charge = {charge.site, charge.is_sampled, 0, allocations_};
    composition_.allocate(charge, block->size, allocations_, now_.allocated);
  }
  note_what_is_listed();
}

void Ledger::move_to_site(const void* address, SiteId site) {
  const Guard guard(*this);
  const Block block = blocks_.copy_of(address);
  if (!block.charge) return;
  composition_.move(block.charge, block.size, site);
  if (PackedBlock* const packed = blocks_.packed.find(address)) {
    packed->site = site;
  } else {
    blocks_.find(address)->charge.site = site;
  }
}

Block Ledger::block_at(const void* address) noexcept {
  const Guard guard(*this);
  return blocks_.copy_of(address);
}

bool Ledger::lists(const void* address) noexcept {
  if (!lists_any_.load(std::memory_order_relaxed)) return false;
  const Guard guard(*this);
  return blocks_.has(address);
}

// It leaves the backlog alone, or a job with graphs would enter that at every free.
[[gnu::noinline]] bool Ledger::keeps_whole(const void* address) noexcept {
  std::lock_guard guard(lock_);
  return blocks_.has_whole(address);
}

bool Ledger::list(const void* address, const Block& block) noexcept {
  const Guard guard(*this);
  return !blocks_.has(address) && add_to_table(address, block);
}

void Ledger::list_packed(const void* address, int64_t size, Charge charge) noexcept {
  std::lock_guard guard(lock_);
  backlog_.add(size, address, charge, /*is_listing=*/true);
  lists_any_.store(true, std::memory_order_relaxed);
  if (unlikely(backlog_.is_full())) enter_reports();
}

std::optional<Block> Ledger::unlist(const void* address) noexcept {
  const Guard guard(*this);
  return take_from_table(address);
}

[[gnu::noinline]] void Ledger::allocate_direct(const void* address, int64_t bytes, Charge charge,
                                               bool was_reserved) noexcept {
  const Guard guard(*this);
  // The last block at this address may have gone through a deleter fetched before counting began.
  if (const auto stale = take_from_table(address)) {
    change_levels(-stale->size, was_reserved ? 0 : -stale->size, stale->charge);
  }
  charge.birth = allocations_ + 1;
  if (add_to_table(address, {bytes, bytes, charge})) {
    change_levels(bytes, was_reserved ? 0 : bytes, charge);
  }
}

bool Ledger::allocate_within_reserved(const void* address, int64_t bytes, Charge charge) noexcept {
  const Guard guard(*this);
  if (unlikely(now_.allocated + bytes > now_.reserved || hooks.levels_changed)) return false;
  charge.birth = allocations_ + 1;
  if (unlikely(!add_packed(address, bytes, charge))) return false;
  change_levels(bytes, 0, charge);
  return true;
}

bool Ledger::free_direct(const void* address, bool stays_reserved) noexcept {
  const Guard guard(*this);
  PackedBlock* const packed = blocks_.packed.find(address);
  if (unlikely(packed == nullptr || observer_)) return free_unusual_block(address, stays_reserved);
  const int64_t bytes = packed->size;
  const Charge charge = packed->charge();
  blocks_.packed.erase(packed);
  change_levels(-bytes, stays_reserved ? 0 : -bytes, charge);
  return true;
}

[[gnu::noinline]] bool Ledger::free_unusual_block(const void* address,
                                                  bool stays_reserved) noexcept {
  const auto block = take_from_table(address);
  if (block) change_levels(-block->size, stays_reserved ? 0 : -block->size, block->charge);
  return block.has_value();
}

void Ledger::unreserve(int64_t bytes) noexcept {
  const Guard guard(*this);
  change_levels(0, -bytes);
}

void Ledger::add_pool(Owner owner, int64_t bytes, int64_t released_bytes) noexcept {
  const Guard guard(*this);
  if (owner == Owner::kGraph) {
    graph_pool_bytes_ += bytes;
    graph_pool_released_bytes_ += released_bytes;
  } else {
    (owner == Owner::kUser ? user_pool_bytes_ : unknown_pool_bytes_) += bytes;
  }
  announce();
}

void Ledger::add_pool_request(Owner owner, int64_t bytes) noexcept {
  const Guard guard(*this);
  if (owner == Owner::kGraph) graph_pool_requested_bytes_ += bytes;
  if (owner == Owner::kUser) user_pool_requested_bytes_ += bytes;
}

void Ledger::count_oom() noexcept {
  const Guard guard(*this);
  ++ooms_;
  composition_.note_oom();
}

void Ledger::count_retries(int64_t count) noexcept {
  const Guard guard(*this);
  retries_ += count;
}

void Ledger::set_sampled(int64_t inactive_split_bytes, int64_t limit_bytes) noexcept {
  const Guard guard(*this);
  inactive_split_bytes_ = inactive_split_bytes;
  limit_bytes_ = limit_bytes;
}

Figures Ledger::read(WindowId id) noexcept {
  const Guard guard(*this);
  settle();
  return figures_of(find(id));
}

Figures Ledger::read(WindowId id, Moment& sites) {
  const Guard guard(*this);
  settle();
  sites = composition_.read(Composition::kNow, now_.allocated, allocations_);
  return figures_of(find(id));
}

WindowId Ledger::open_window(Figures& at_start) {
  const Guard guard(*this);
  settle();
  windows_.push_back({++last_id_, Extremes::at(now_)});
  at_start = figures_of(windows_.end() - 1);
  return last_id_;
}

Figures Ledger::close_window(WindowId id) noexcept {
  const Guard guard(*this);
  settle();
  const auto window = find(id);
  const Figures figures = figures_of(window);
  if (window != windows_.end()) windows_.erase(window);
  return figures;
}

void Ledger::restart_window(WindowId id) noexcept {
  const Guard guard(*this);
  settle();
  if (const auto window = find(id); window != windows_.end()) window->extremes = running_;
  if (id == kSnapshotWindow && is_used()) {
    composition_.restart_snapshot_peak(now_.allocated, allocations_);
  }
}

Moment Ledger::read_sites(Composition::View view) {
  const Guard guard(*this);
  return composition_.read(view, now_.allocated, allocations_);
}

StepCurve Ledger::read_curve() {
  const Guard guard(*this);
  return composition_.read_curve();
}

void Ledger::end_step(bool was_counted) noexcept {
  const Guard guard(*this);
  composition_.end_step(now_.allocated, allocations_, was_counted);
}

Tick Ledger::end_tick(Figures& figures, Details& details) {
  const Guard guard(*this);
  settle();
  figures = figures_of(find(kLifetimeWindow));
  fill_details(details);
  return {std::exchange(find(kTickWindow)->extremes, running_),
          std::exchange(ticks_peak_outside_pools_, now_.allocated - allocated_in_pools_),
          graph_pool_bytes_ + user_pool_bytes_ + unknown_pool_bytes_};
}

void Ledger::read_all(Figures& figures, Details& details, Floors::Table& floors) noexcept {
  const Guard guard(*this);
  settle();
  figures = figures_of(find(kLifetimeWindow));
  fill_details(details);
  floors_.fill(floors);
}

void Ledger::set_observer(std::unique_ptr<BlockObserver> observer) noexcept {
  const Guard guard(*this);
  observer_.swap(observer);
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

bool Ledger::add_packed(const void* address, int64_t size, Charge charge) noexcept try {
  if (unlikely(observer_ || blocks_.has_whole(address))) return false;
  if (unlikely(!blocks_.packed.add(PackedBlock::of(address, size, charge)))) return false;
  lists_any_.store(true, std::memory_order_relaxed);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// If the host is out of memory, the job has its block, and that matters more than the count.
bool Ledger::add_to_table(const void* address, Block block) noexcept try {
  if (block.charge.birth == 0) block.charge.birth = allocations_;
  if (observer_) {
    observer_->allocated(blocks_.add(address, block));
  } else if (block.pool != kNoPool || block.size > PackedBlock::kMaxBytes) {
    blocks_.add(address, block);
  } else {
    blocks_.packed.add(PackedBlock::of(address, block.size, block.charge));
  }
  note_what_is_listed();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

std::optional<Block> Ledger::take_from_table(const void* address) noexcept {
  const auto block = blocks_.take(address);
  if (!block) return block;
  note_what_is_listed();
  if (observer_) tell_of_free(*block);
  return block;
}

[[gnu::noinline]] void Ledger::tell_of_free(const Block& block) noexcept try {
  observer_->freed(block);
} catch (const std::bad_alloc&) {
}

void Ledger::announce_if_used() noexcept {
  const Guard guard(*this);
  if (is_used()) announce();
}

inline void Ledger::change_levels(int64_t allocated, int64_t reserved, Charge charge) noexcept {
  if (likely(allocated > 0)) {
    floors_.add(now_.allocated);
    ++allocations_;
    if (likely(bool(charge))) {
      composition_.allocate(charge, allocated, allocations_, now_.allocated + allocated);
    }
  } else if (likely(allocated < 0 && charge)) {
    composition_.free(charge, -allocated);
  }
  now_.allocated += allocated;
  now_.reserved += reserved;
  composition_.note_level(now_.allocated, allocations_);
  running_.widen_to(Extremes::at(now_));
  ticks_peak_outside_pools_ =
      std::max(ticks_peak_outside_pools_, now_.allocated - allocated_in_pools_);
  if (unlikely(!is_used()) && now_.reserved > 0) note_first_use();
  if (unlikely(hooks.levels_changed && is_used())) announce();
}

[[gnu::noinline]] void Ledger::note_first_use() noexcept {
  is_used_ = true;
  const int space = this - &ledger_of(0);
  int highest = highest_used_space;
  while (highest < space && !highest_used_space.compare_exchange_weak(highest, space)) continue;
}

[[gnu::noinline]] void Ledger::announce() noexcept {
  const Amounts amounts{now_.allocated, now_.reserved,
                        unknown_pool_bytes_ == 0 ? graph_pool_bytes_ : kUnknown};
  const int64_t earlier_peak = windows_[kLifetimeWindow].extremes.peak.allocated;
  hooks.levels_changed(this - &ledger_of(0), amounts,
                       std::max(earlier_peak, running_.peak.allocated));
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
