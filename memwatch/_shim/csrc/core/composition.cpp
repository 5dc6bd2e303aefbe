#include "core/composition.h"

#include <time.h>

#include <algorithm>
#include <utility>

#include "core/sites.h"

namespace memwatch {

inline int Composition::Held::add(Charge charge, int64_t size, int sign) noexcept {
  int blocks = 1;
  if (unlikely(charge.is_sampled && size < kSamplingBytes)) {
    samples += sign;
    blocks = kSamplingBytes / size;
  } else {
    bytes += sign * size;
  }
  count += sign * blocks;
  return blocks;
}

// Null if the host is out of memory.
inline Composition::Entry* Composition::entry_to_change(SiteId site) noexcept {
  if (unlikely(site >= entries_.size()) && !make_room(site)) return nullptr;
  Entry& entry = entries_[site];
  if (unlikely(entry.epoch != epoch_)) {
    entry.epoch = epoch_;
    pasts_[site].at_peak = entry.now;
  }
  return &entry;
}

void Composition::allocate(Charge charge, int64_t bytes, int64_t allocations,
                           int64_t level) noexcept {
  Entry* const entry = entry_to_change(charge.site);
  if (unlikely(entry == nullptr)) return;
  const Held before = entry->now;
  const int64_t weight = charge.weight_of(bytes);
  if (unlikely(is_tracing_)) trace_change(charge.site, weight, /*is_from_this_step=*/true);
  const bool is_in_the_same_step = before.last_birth > steps_.ends()[0];
  entry->now.fresh_bytes = is_in_the_same_step * before.fresh_bytes + weight;
  entry->now.last_birth = allocations;
  entry->ever_count += entry->now.add(charge, bytes, 1);
  entry->ever_bytes += weight;
  latest_ = charge.site;
  if (likely(entry->scales)) {
    scaling_bytes_ += weight;
    steps_.note_level(level, scaling_bytes_);
  }
  if (unlikely(entry->now.total() > entry->highest_bytes)) note_high(charge, before);
}

void Composition::free(Charge charge, int64_t bytes) noexcept {
  Entry* const entry = entry_to_change(charge.site);
  if (unlikely(entry == nullptr)) return;
  const int64_t weight = charge.weight_of(bytes);
  const bool is_from_this_step = charge.birth > steps_.ends()[0];
  if (unlikely(is_tracing_)) trace_change(charge.site, -weight, is_from_this_step);
  entry->now.add(charge, bytes, -1);
  entry->now.fresh_bytes -= is_from_this_step ? weight : 0;
  scaling_bytes_ -= entry->scales ? weight : 0;
}

void Composition::move(Charge charge, int64_t bytes, SiteId to) noexcept try {
  if (entry_to_change(to) == nullptr) return;
  free(charge, bytes);
  for (const auto& [site, sign] : {std::pair(charge.site, -1), std::pair(to, 1)}) {
    Held change;
    change.add(charge, bytes, sign);
    entries_[site].ever_bytes += change.total();
    entries_[site].ever_count += change.count;
    if (charge.birth <= peak_.allocations) pasts_[site].at_peak.add(charge, bytes, sign);
    if (charge.birth > earlier_peak_.allocations) continue;
    auto& rows = earlier_peak_.sites;
    auto row = std::find_if(rows.begin(), rows.end(),
                            [wanted = site](const SiteUsage& each) { return each.site == wanted; });
    if (row == rows.end()) row = rows.insert(row, {site});
    row->bytes += change.bytes;
    row->sampled_bytes += change.samples * kSamplingBytes;
    row->count += change.count;
  }
  if (is_tracing_) trace_change(to, charge.weight_of(bytes), /*is_from_this_step=*/false);
  entries_[to].now.add(charge, bytes, 1);
} catch (const std::bad_alloc&) {
}

void Composition::update_scaling(SiteId site) noexcept {
  if (site >= entries_.size()) return;
  Entry& entry = entries_[site];
  if (entry.scales) scaling_bytes_ -= entry.now.total();
  entry.scales = sites::scales_with_the_batch(site);
  if (entry.scales) scaling_bytes_ += entry.now.total();
}

// A job whose steps are alike never comes here after its first step.
[[gnu::noinline]] void Composition::note_high(Charge charge, const Held& before) noexcept try {
  const SiteId site = charge.site;
  Entry& entry = entries_[site];
  Past& past = pasts_[site];
  if (2 * entry.now.total() < past.latest.bytes) {  // after an OOM
    past.latest = {};
    past.highs.clear();
  }
  entry.highest_bytes = std::max(entry.now.total(), past.latest.bytes);
  if (entry.highest_bytes == past.latest.bytes) return;
  const High high{entry.now.last_birth, finished_steps + 1, entry.highest_bytes};
  const High last = std::exchange(past.latest, high);
  const bool is_the_same_thread = std::exchange(past.rose_on, charge.thread) == charge.thread;
  if (last.bytes == 0) return update_scaling(site);

  // One operator may make a few blocks in a row. Otherwise an earlier call's block is still there.
  const bool is_a_later_call = entry.now.last_birth - before.last_birth > 2 || before.count >= 8;
  const bool is_a_models = sites::site_of(site).phase != Phase::kOptimizer;
  if (before.total() > 0 && is_a_later_call && is_the_same_thread && is_a_models) {
    sites::note_kept(site, sites::site_of(site).kind_if_kept);
  }
  if (past.highs.empty() || 16 * last.bytes >= 17 * past.highs.back().bytes) {
    past.highs.push_back(last);
  }
} catch (const std::bad_alloc&) {
}

void Composition::restart_snapshot_peak(int64_t allocated_bytes, int64_t allocations) noexcept {
  try {
    if (peak_.total_bytes > earlier_peak_.total_bytes) earlier_peak_ = read(kSnapshotPeak, 0, 0);
  } catch (const std::bad_alloc&) {
  }
  set_peak(allocated_bytes, allocations);
}

void Composition::note_oom() noexcept {
  for (Entry& entry : entries_) entry.highest_bytes = 0;
}

void Composition::end_step(int64_t allocated_bytes, int64_t allocations,
                           bool was_counted) noexcept {
  const bool was_tracing = is_tracing_;
  if (was_tracing) finish_tracing(finished_steps, !was_counted);
  if (was_counted) trace_.doubt_past_steps();
  steps_.end(allocations, was_counted);
  if (was_tracing && !trace_.is_steady()) {
    // No site needs to be read again, and both curves have their room.
    trace_.kinds[int(sites::Kind::kActivations)] = 0;
    trace_.begin(allocated_bytes, allocations, /*is_at_a_steps_start=*/true);
    is_tracing_ = true;
  } else if (!trace_.is_steady()) {
    start_tracing(allocated_bytes, allocations, /*is_at_a_steps_start=*/true);
  }
  if (was_counted && peak_.step > finished_steps) {
    peak_.step = finished_steps;
    peak_.step_start = steps_.ends()[1];
  }
}

Moment Composition::read(View view, int64_t allocated_bytes, int64_t allocations) const {
  if (view == kLifetimePeak && earlier_peak_.total_bytes >= peak_.total_bytes) return earlier_peak_;
  const bool is_peak = view == kSnapshotPeak || view == kLifetimePeak;
  Moment moment = is_peak ? peak_ : now(allocated_bytes, allocations);
  moment.batch = steps_.batch();
  for (size_t site = 0; site < entries_.size(); ++site) {
    const Entry& entry = entries_[site];
    SiteUsage usage{SiteId(site)};
    if (view == kEverAllocated) {
      usage.bytes = entry.ever_bytes;
      usage.count = entry.ever_count;
    } else if (view != kHighs) {
      const Held& held = is_peak && entry.epoch == epoch_ ? pasts_[site].at_peak : entry.now;
      const int64_t fresh_bytes = held.last_birth > moment.step_start ? held.fresh_bytes : 0;
      usage.bytes = held.bytes;
      usage.sampled_bytes = held.samples * kSamplingBytes;
      usage.count = held.count;
      if (moment.step_start > 0) usage.earlier_bytes = held.total() - fresh_bytes;
    } else if (const Past& past = pasts_[site]; !past.highs.empty()) {
      usage.bytes = past.latest.bytes - past.highs.front().bytes;
      usage.highs = past.highs;
      usage.highs.push_back(past.latest);
    }
    if (usage.total() > 0) moment.sites.push_back(std::move(usage));
  }
  return moment;
}

// The coarse clock is read with no system call, whatever the machine's clock source.
Moment Composition::now(int64_t allocated_bytes, int64_t allocations) const noexcept {
  timespec time;
  clock_gettime(CLOCK_REALTIME_COARSE, &time);
  const int64_t unix_ns = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  const int64_t step = finished_steps.load(std::memory_order_relaxed) + 1;
  return {allocated_bytes, allocations, unix_ns, step, steps_.ends()[0], latest_};
}

[[gnu::noinline]] void Composition::set_peak(int64_t allocated_bytes,
                                             int64_t allocations) noexcept {
  ++epoch_;
  peak_ = now(allocated_bytes, allocations);
  if (!is_tracing_ && trace_.is_well_above_the_kept_step(allocated_bytes)) {
    start_tracing(allocated_bytes, allocations, /*is_at_a_steps_start=*/allocations <= 1);
  }
}

[[gnu::noinline]] bool Composition::make_room(SiteId site) noexcept try {
  size_t room = 256;
  while (room <= site) room *= 2;
  pasts_.reserve(room);
  entries_.reserve(room);
  pasts_.resize(site + 1);
  entries_.resize(site + 1);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

StepCurve Composition::read_curve() {
  if (!is_tracing_) return trace_.kept();
  for (size_t site = 0; site < entries_.size(); ++site) update_traced_kind(site);
  return trace_.highest_so_far(finished_steps + 1);
}

void Composition::start_tracing(int64_t allocated_bytes, int64_t allocations,
                                bool is_at_a_steps_start) noexcept try {
  if (entries_.empty()) return;  // as with profiles off
  trace_.kinds = {};
  for (size_t site = 0; site < entries_.size(); ++site) {
    entries_[site].traced_kind = sites::kind_of(site);
    add_by_kind(trace_.kinds, entries_[site], 1);
  }
  trace_.begin(allocated_bytes, allocations, is_at_a_steps_start);
  is_tracing_ = true;
} catch (const std::bad_alloc&) {
}

void Composition::finish_tracing(int64_t step, bool is_at_a_steps_end) noexcept {
  if (trace_.may_be_kept()) {
    for (size_t site = 0; site < entries_.size(); ++site) update_traced_kind(site);
  }
  trace_.finish(step, is_at_a_steps_end);
  is_tracing_ = false;
}

[[gnu::noinline]] void Composition::trace_level(int64_t allocated_bytes,
                                                int64_t allocations) noexcept {
  if (trace_.note_level(allocated_bytes, allocations, latest_)) return;
  finish_tracing(finished_steps + 1, /*is_at_a_steps_end=*/false);
}

// Activations that have outlived their step are merely kept, as in a profile. The trace leaves them
// out, and so they fall to "other", which is whatever the other kinds leave of the total.
[[gnu::noinline]] void Composition::trace_change(SiteId site, int64_t bytes,
                                                 bool is_from_this_step) noexcept {
  update_traced_kind(site);
  const sites::Kind kind = entries_[site].traced_kind;
  if (is_from_this_step || kind != sites::Kind::kActivations) trace_.kinds[int(kind)] += bytes;
}

void Composition::add_by_kind(BytesByKind& kinds, const Entry& entry, int sign) const noexcept {
  const Held& held = entry.now;
  const int64_t fresh_bytes = held.last_birth > steps_.ends()[0] ? held.fresh_bytes : 0;
  const bool are_activations = entry.traced_kind == sites::Kind::kActivations;
  kinds[int(entry.traced_kind)] += sign * (are_activations ? fresh_bytes : held.total());
}

void Composition::update_traced_kind(SiteId site) noexcept {
  Entry& entry = entries_[site];
  const sites::Kind kind = sites::kind_of(site);
  if (likely(kind == entry.traced_kind)) return;
  BytesByKind change{};
  add_by_kind(change, entry, -1);
  entry.traced_kind = kind;
  add_by_kind(change, entry, 1);
  if (entry.now.total() != 0) trace_.correct(change, entry.now.last_birth);
}

}  // namespace memwatch
