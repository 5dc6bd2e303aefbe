// Unit tests of csrc/base and csrc/core, which need no torch. The argument names the test to run.
#include <sys/wait.h>
#include <unistd.h>

#include <cassert>
#include <map>
#include <random>
#include <string>
#include <thread>

#include "core/composition.cpp"
#include "core/events.cpp"
#include "core/labels.cpp"
#include "core/ledger.cpp"
#include "core/profile.h"
#include "core/sites.cpp"

using namespace memwatch;

static const void* at(uintptr_t address) { return reinterpret_cast<const void*>(address); }
static Ledger& ledger = ledger_of(0);

static void each_window_has_its_own_peak() {
  ledger.set_cached_allocated(900, Subject::kUnlisted);
  ledger.set_cached_allocated(100, Subject::kUnlisted);
  Figures at_start;
  const WindowId window = ledger.open_window(at_start);
  assert(ledger.set_cached_allocated(400, Subject::kUnlisted) == 300);
  ledger.set_cached_allocated(0, Subject::kUnlisted);
  assert(at_start.allocated_bytes == 100);
  assert(ledger.close_window(window).peak_allocated_bytes == 400);
  assert(ledger.read(window).peak_allocated_bytes == kUnknown);
  assert(ledger.read(kLifetimeWindow).peak_allocated_bytes == 900);
  assert(ledger.read(kLifetimeWindow).allocations == 2);
}

static void a_free_that_is_counted_early_is_counted_once() {
  ledger.set_cached_allocated(500, Subject::kInPool);
  ledger.count_free_early({200});
  ledger.set_cached_allocated(600, Subject::kUnlisted);
  ledger.set_cached_allocated(400, Subject::kCountedEarlier);
  Figures figures;
  Details details;
  assert(ledger.end_tick(figures, details).peak_outside_pools == 100);
  assert(figures.allocated_bytes == 400 && figures.peak_allocated_bytes == 500);
}

static void sites_add_up_to_what_is_allocated() {
  ledger.allocate_direct(at(1), 10, {});
  for (uintptr_t address = 2; address < 102; ++address)
    ledger.allocate_direct(at(address), 20, {20});
  for (uintptr_t address = 2; address < 52; ++address) ledger.free_direct(at(address), false);
  ledger.allocate_direct(at(101), 5, {20});  // whose last block was freed unseen
  const Moment now = profile::read(0, Composition::kNow);
  assert(now.total_bytes == 995 && now.sites.size() == 2);
  assert(now.sites[0].site == 20 && now.sites[0].bytes == 985 && now.sites[1].bytes == 10);
}

static void a_block_that_moves_does_so_in_the_peaks_that_it_has_lived_through() {
  const auto bytes_of = [](SiteId site, Composition::View view) {
    for (const SiteUsage& usage : profile::read(0, view).sites) {
      if (usage.site == site) return usage.bytes;
    }
    return int64_t{0};
  };
  ledger.allocate_direct(at(1), 10, {20});
  ledger.allocate_direct(at(2), 900, {20});
  ledger.free_direct(at(2), false);
  ledger.restart_window(kSnapshotWindow);
  ledger.allocate_direct(at(3), 100, {20});
  ledger.move_to_site(at(1), 21);
  ledger.move_to_site(at(3), 21);
  assert(bytes_of(21, Composition::kLifetimePeak) == 10);
  assert(bytes_of(20, Composition::kLifetimePeak) == 900);
  assert(bytes_of(21, Composition::kSnapshotPeak) == 110);
  ledger.free_direct(at(1), false);
  assert(bytes_of(21, Composition::kNow) == 100 && bytes_of(20, Composition::kNow) == 0);
}

static void the_peaks_sites_are_those_of_a_copy_made_at_it() {
  std::mt19937 random(0);
  std::map<uintptr_t, std::pair<SiteId, int64_t>> live;
  std::map<SiteId, int64_t> now, at_peak;
  int64_t total = 0, peak = 0;
  for (int i = 0; i < 100'000; ++i) {
    const uintptr_t address = 512 * (1 + random() % (i < 50'000 ? 20'000 : 300));
    if (const auto block = live.extract(address)) {
      ledger.free_direct(at(address), false);
      now[block.mapped().first] -= block.mapped().second, total -= block.mapped().second;
    } else {
      const auto [site, size] = live[address] = {20 + random() % 30, 1 + random() % 1000};
      ledger.allocate_direct(at(address), size, {site});
      now[site] += size, total += size;
    }
    if (i % 30'000 == 0) ledger.restart_window(kSnapshotWindow), peak = -1;
    if (total > peak) peak = total, at_peak = now;
    if (i % 100 != 0) continue;
    const Moment moment = profile::read(0, Composition::kSnapshotPeak);
    int64_t sum = 0;
    for (const SiteUsage& usage : moment.sites)
      sum += usage.bytes, assert(usage.bytes == at_peak[usage.site]);
    assert(moment.total_bytes == peak && sum == peak);
  }
  const int64_t highest = ledger.read(kLifetimeWindow).peak_allocated_bytes;
  assert(profile::read(0, Composition::kLifetimePeak).total_bytes == highest);
}

static SiteId site_of_kind(sites::Kind kind) {
  sites::Site site;
  site.caller = sites::count();
  site.first_kind = site.kind_if_kept = kind;
  return sites::intern(site);
}

void end_step() { finish_step(finished_steps + 1, /*was_counted=*/false); }

static StepPoint highest_point(const StepCurve& curve) {
  return *std::max_element(curve.points.begin(), curve.points.end(),
                           [](auto& a, auto& b) { return a.total_bytes < b.total_bytes; });
}

static void a_steps_curve_has_the_exact_peak_and_its_kinds() {
  std::vector<SiteId> all;
  for (int kind = 0; kind < 6; ++kind) all.push_back(site_of_kind(sites::Kind(kind)));
  std::mt19937 random(0);
  std::map<uintptr_t, bool> is_live;
  ledger.allocate_direct(at(1), 1, {all[0]});
  int64_t highest = 0;
  for (int step = 1; step <= 8; ++step) {
    ledger.restart_window(kSnapshotWindow);
    for (int i = 0; i < 3 * step * step * step * step; ++i) {
      const uintptr_t address = 512 * (1 + random() % (20 * step));
      const Charge charge = random() % 7 ? Charge{all[random() % 6]} : Charge{};
      if (bool& lives = is_live[address]; std::exchange(lives, !lives)) {
        ledger.free_direct(at(address), false);
      } else {
        ledger.allocate_direct(at(address), 1 + random() % 1000, charge);
      }
    }
    const Moment peak = profile::read(0, Composition::kSnapshotPeak);
    end_step();
    assert(peak.total_bytes > std::exchange(highest, peak.total_bytes));
    const StepCurve curve = ledger.read_curve();
    assert(curve.step == step && curve.is_whole && curve.points.size() <= StepTrace::kMaxPoints);
    const StepPoint point = highest_point(curve);
    assert(point.total_bytes == peak.total_bytes && point.allocations == peak.allocations);
    for (const profile::Part& part : profile::kinds_of(peak)) {
      for (int kind = 0; kind < int(sites::Kind::kOther); ++kind) {
        assert(part.name != sites::kKindNames[kind] || point.kinds[kind] == part.bytes);
      }
    }
  }
}

static void a_kind_that_comes_out_late_holds_for_the_blocks_whole_life() {
  const SiteId state = site_of_kind(sites::Kind::kTemporaries);
  ledger.allocate_direct(at(1), 100, {state});
  ledger.allocate_direct(at(2), 30, {site_of_kind(sites::Kind::kTemporaries)});
  ledger.free_direct(at(2), false);
  sites::note_kept(state, sites::Kind::kState);
  end_step();
  assert((highest_point(ledger.read_curve()).kinds == BytesByKind{0, 0, 100, 0, 30, 0}));
}

static void like_steps_are_not_followed_until_the_level_is_well_above_them() {
  const SiteId site = site_of_kind(sites::Kind::kActivations);
  const auto step_of = [&](int64_t bytes) {
    ledger.allocate_direct(at(1), bytes, {site});
    ledger.free_direct(at(1), false);
    end_step();
    return ledger.read_curve();
  };
  for (int i = 0; i < 9; ++i) step_of(1000);
  StepCurve curve = step_of(1020);
  assert(curve.step == 2 && curve.peak_bytes == 1000);
  curve = step_of(2000);
  assert(curve.step == 11 && curve.peak_bytes == 2000 && !curve.is_whole);
  curve = step_of(2000);
  assert(curve.step == 12 && curve.is_whole && highest_point(curve).kinds[3] == 2000);
}

static void unlike_steps_are_followed_only_until_none_has_been_higher_for_a_while() {
  const SiteId site = site_of_kind(sites::Kind::kActivations);
  const auto peak_after_steps = [&](int count, int64_t last_bytes) {
    for (int left = count; left > 0; --left) {
      ledger.allocate_direct(at(1), left == 1 ? last_bytes : 100 + left % 2 * 100, {site});
      ledger.free_direct(at(1), false);
      end_step();
    }
    return ledger.read_curve().peak_bytes;
  };
  assert(peak_after_steps(10, 1000) == 1000);
  assert(peak_after_steps(30, 1010) == 1010);
  assert(peak_after_steps(40, 1020) == 1010);
  assert(peak_after_steps(40, 2000) == 2000);
}

// Ledger 0 is read only now and then, and ledger 1 enters each report as it comes.
static void a_backlog_changes_nothing_that_a_reader_sees() {
  std::vector<SiteId> all;
  for (int site = 0; site < 12; ++site) all.push_back(site_of_kind(sites::Kind(site % 6)));
  const auto on_both = [](auto action) {
    action(ledger_of(0)), action(ledger_of(1));
    ledger_of(1).enter_backlog();
  };
  const auto seen_in = [](Ledger& own) {
    Figures figures;
    Details details;
    const Tick tick = own.end_tick(figures, details);
    std::vector<int64_t> seen{figures.allocated_bytes, figures.peak_allocated_bytes,
                              figures.allocations, tick.extremes.floor_allocated,
                              tick.extremes.peak.allocated};
    for (const auto view : {Composition::kNow, Composition::kSnapshotPeak, Composition::kHighs}) {
      for (const SiteUsage& usage : own.read_sites(view).sites) {
        seen.insert(seen.end(), {usage.site, usage.total(), usage.count, usage.earlier_bytes});
        for (const High& high : usage.highs) seen.insert(seen.end(), {high.step, high.bytes});
      }
    }
    for (const StepPoint& point : own.read_curve().points) seen.push_back(point.total_bytes);
    return seen;
  };
  on_both([](Ledger& own) { own.set_cached_reserved(1 << 30); });
  std::mt19937 random(0);
  std::map<uintptr_t, std::pair<int64_t, bool>> live;
  int64_t total = 0, charged = 0;
  for (int i = 0; i < 100'000; ++i) {
    const uintptr_t address = 512 * (1 + random() % (100 + i / 300));
    if (const auto block = live.extract(address)) {
      const auto [size, is_charged] = block.mapped();
      total -= size, charged -= is_charged * size;
      on_both([&](Ledger& own) { own.report(total, {}, at(address)); });
    } else {
      const int64_t size = 1 + random() % 1000;
      const Charge charge = random() % 5 ? Charge{all[random() % all.size()]} : Charge{};
      live[address] = {size, bool(charge)};
      total += size, charged += bool(charge) * size;
      on_both([&](Ledger& own) { assert(own.report(total, charge, nullptr) == size); });
      if (charge) on_both([&](Ledger& own) { own.list_packed(at(address), size, charge); });
    }
    if (random() % 3000 == 0) finish_step(finished_steps + 1, /*was_counted=*/false);
    if (random() % 9000 == 0) on_both([](Ledger& own) { own.restart_window(kSnapshotWindow); });
    if (random() % 700 != 0) continue;
    assert(seen_in(ledger_of(0)) == seen_in(ledger_of(1)));
    int64_t sum = 0;
    for (const SiteUsage& usage : ledger.read_sites(Composition::kNow).sites) sum += usage.bytes;
    assert(sum == charged && ledger.read(kLifetimeWindow).allocated_bytes == total);
  }
}

static void a_block_that_is_kept_whole_just_before_its_free_is_refunded() {
  ledger.report(512, {20}, nullptr);
  ledger.list_packed(at(1), 512, {20});
  assert(!ledger.keeps_whole(at(1)));
  ledger.with_blocks([](BlockTable& table, BlockObserver*) { assert(table.find(at(1))); });
  ledger.report(0, {}, at(1));
  assert(!ledger.lists(at(1)) && ledger.read_sites(Composition::kNow).sites.empty());
}

static void a_new_peak_has_its_own_time_and_not_its_readers() {
  const auto now_ns = [] { return ledger.read_sites(Composition::kNow).unix_ns; };
  ledger.report(100, {}, nullptr);
  ledger.report(0, {}, nullptr);
  const int64_t before = now_ns();
  ledger.report(101, {}, nullptr);
  const int64_t after = ledger_of(1).read_sites(Composition::kNow).unix_ns;
  usleep(30'000);
  const int64_t time = ledger.read_sites(Composition::kSnapshotPeak).unix_ns;
  assert(before <= time && time <= after);
}

static void a_timeline_sees_each_report_at_once() {
  static int64_t shown = 0;
  ledger.set_cached_reserved(1000);
  ledger.report(900, {}, nullptr);
  follow_levels([](int, const Amounts& amounts, int64_t) { shown = amounts.allocated; });
  for (const int64_t total : {100, 300, 0}) {
    ledger.report(total, {}, nullptr);
    assert(shown == total);
  }
}

static void any_rare_flag_is_on_until_the_last_goes_off() {
  static RareFlag first, second;
  assert(!RareFlag::any());
  first = true, second = true, first = false;
  assert(RareFlag::any() && second && !first);
  second = false;
  assert(!RareFlag::any());
}

static void a_job_with_no_steps_is_followed_only_for_a_while() {
  const SiteId site = site_of_kind(sites::Kind::kOther);
  for (int i = 0; i < 1'700'000; ++i) {
    ledger.allocate_direct(at(1), i == 1'000'003 ? 9 : 1, {site});
    ledger.free_direct(at(1), false);
  }
  const StepCurve curve = ledger.read_curve();
  assert(curve.end < 1'650'000 && !curve.is_whole && highest_point(curve).total_bytes == 9);
}

static void estimates_are_made_to_add_up_to_the_total() {
  profile_mode = ProfileMode::kSampled;
  const auto bytes_with = [](int64_t total) {
    std::vector<int64_t> bytes;
    Moment moment{total};
    moment.sites = {{20, 100, 0}, {21, 0, 200}, {22, 0, 100}};
    for (const SiteUsage& usage : profile::balanced(moment).sites) bytes.push_back(usage.bytes);
    return bytes;
  };
  assert((bytes_with(450) == std::vector<int64_t>{100, 200, 100, 50}));
  assert((bytes_with(251) == std::vector<int64_t>{100, 100, 51}));
}

static void an_observer_sees_each_free_once() {
  static std::vector<int64_t> sizes;
  struct Observer : BlockObserver {
    void allocated(Block& block) override { block.serial = 3; }
    void freed(const Block& block) override { sizes.push_back(block.size); }
  };
  ledger.set_cached_allocated(100, Subject::kUnlisted);
  ledger.set_observer(std::make_unique<Observer>());
  assert(ledger.list(at(1), {60, 50}) && !ledger.list(at(1), {1, 1}));
  const auto block = ledger.unlist(at(1));
  assert(block->serial == 3 && !ledger.lists(at(1)));
  ledger.set_cached_allocated(40, subject_of(block));
  ledger.set_cached_allocated(0, subject_of(ledger.unlist(at(2))));
  assert((sizes == std::vector<int64_t>{60, 40}));
}

static void floors_keep_the_lowest_level_of_each_stretch() {
  Floors floors;
  for (int64_t level = 1; level <= 32; ++level) floors.add(level);
  Floors::Table table;
  floors.fill(table);
  assert(table[0][31] == -1 && table[0][32] == 1 && table[0][63] == 32);
  assert(table[1][61] == -1 && table[1][62] == 1 && table[1][63] == 17);
}

static void a_full_queue_loses_no_spike() {
  events::open();
  for (int i = 0; i < 300'000; ++i) events::add_levels(0, {i == 299'000 ? 9 : 1, 0, 0});
  events::Batch batch;
  events::take(batch);
  assert(batch.dropped > 0 && batch.events.back().amounts.allocated == 1);
  assert(batch.events[batch.events.size() - 2].amounts.allocated == 9);
}

static void labels_are_shared_until_the_table_is_full() {
  const Label first = labels::intern("layer", false);
  for (int i = 0; i < 60'000; ++i) labels::intern(std::to_string(i), true);
  assert(labels::intern("layer", true) == first && labels::text_of(first) == "layer");
  assert(labels::intern("one more scope", true) == kOthers);
  assert(labels::intern("one more module", false) != kOthers);
}

static int status_of_child(void (*work)()) {
  if (fork() == 0) alarm(20), work(), _exit(0);
  int status = -1;
  wait(&status);
  return status;
}

static void a_forked_child_finds_no_lock_held() {
  std::thread([] {
    for (;;) ledger.allocate_direct(at(1), 1, {}), labels::intern("busy", false);
  }).detach();
  for (int i = 0; i < 100; ++i) {
    assert(status_of_child([] { ledger.read(kLifetimeWindow), labels::text_of(0); }) == 0);
  }
}

static void taking_locks_out_of_order_aborts() {
  static Mutex<LockRank::kPools> outer;
  static SpinLock<LockRank::kLedger> inner;
  assert(status_of_child([] { outer.lock(), inner.lock(); }) == 0);
  assert(WTERMSIG(status_of_child([] { inner.lock(), outer.lock(); })) == SIGABRT);
}

#define CASE(name) {#name, name}

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> cases{
      CASE(each_window_has_its_own_peak),
      CASE(a_free_that_is_counted_early_is_counted_once),
      CASE(sites_add_up_to_what_is_allocated),
      CASE(a_block_that_moves_does_so_in_the_peaks_that_it_has_lived_through),
      CASE(the_peaks_sites_are_those_of_a_copy_made_at_it),
      CASE(a_steps_curve_has_the_exact_peak_and_its_kinds),
      CASE(a_kind_that_comes_out_late_holds_for_the_blocks_whole_life),
      CASE(like_steps_are_not_followed_until_the_level_is_well_above_them),
      CASE(unlike_steps_are_followed_only_until_none_has_been_higher_for_a_while),
      CASE(a_backlog_changes_nothing_that_a_reader_sees),
      CASE(a_block_that_is_kept_whole_just_before_its_free_is_refunded),
      CASE(a_new_peak_has_its_own_time_and_not_its_readers),
      CASE(a_timeline_sees_each_report_at_once),
      CASE(any_rare_flag_is_on_until_the_last_goes_off),
      CASE(a_job_with_no_steps_is_followed_only_for_a_while),
      CASE(estimates_are_made_to_add_up_to_the_total),
      CASE(an_observer_sees_each_free_once),
      CASE(floors_keep_the_lowest_level_of_each_stretch),
      CASE(a_full_queue_loses_no_spike),
      CASE(labels_are_shared_until_the_table_is_full),
      CASE(a_forked_child_finds_no_lock_held),
      CASE(taking_locks_out_of_order_aborts),
  };
  cases.at(arguments[1])();
  _exit(0);
}
