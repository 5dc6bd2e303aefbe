#include "record/record_file.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "core/labels.h"
#include "core/profile.h"
#include "record/checked_bytes.h"
#include "record/history.h"
#include "record/host_memory.h"
#include "record/libraries.h"
#include "record/recent.h"

namespace memwatch {
namespace {

enum : uint32_t {
  kCachingIsOff = 1,
  kHasModules = 2,
  kHasExited = 4,
  kHasSummary = 16,
  kAnswers = 32
};
constexpr int64_t kFastGrowthBytes = 16 << 20;  // of resident memory
constexpr size_t kModulesShown = 20;
// As in memwatch/_record/layout.py: room for a device's entries, and for so many devices'.
constexpr size_t kModuleRoom = (kModulesShown + 1) * (12 + labels::kMaxBytes);
constexpr size_t kDevicesWithModules = 16;

struct DevicePast {
  Recent recent;
  History history;
};

struct Past {
  std::chrono::milliseconds running_time{};  // the sum of the ticks' periods
  std::map<int, DevicePast> devices;
  ProfileFile profile;
  HostMemory host;
  History host_history;
  History::Values host_values{};
  std::chrono::milliseconds next_host_read{};
  int64_t resident_when_read = 0;
};
Past& past = *new Past;

void add_entry(std::string& entries, uint16_t position, uint8_t tag, std::string_view name,
               int64_t bytes) {
  name.remove_prefix(name.size() - std::min(name.size(), labels::kMaxBytes));
  struct [[gnu::packed]] {
    int64_t bytes;
    uint16_t position;
    uint8_t tag;
    uint8_t name_size;
  } const head{bytes, position, tag, static_cast<uint8_t>(name.size())};
  entries.append(reinterpret_cast<const char*>(&head), sizeof head).append(name);
}

std::string section_of(const std::string& entries) {
  CheckedBytes section;
  section.add<uint32_t>(entries.size());
  section.add_text(entries);
  return section.sealed();
}

}  // namespace

RecordFile::RecordFile(int descriptor, int64_t offset, std::vector<int> devices)
    : file_(descriptor), offset_(offset), devices_(std::move(devices)) {}

void RecordFile::set_paths(std::string cgroup, FilePlace profile) {
  past.host = HostMemory(std::move(cgroup));
  past.profile.place = std::move(profile);
}
void RecordFile::forget_parents_past() { new (&past) Past; }  // it may be half changed

size_t RecordFile::section_bytes() const {
  return 8 + std::min(devices_.size(), kDevicesWithModules) * kModuleRoom;
}

// The host's series comes first.
int64_t RecordFile::history_offset(size_t series) const {
  const size_t frame_bytes = 16 + devices_.size() * (sizeof(Figures) + sizeof(Details));
  return offset_ + frame_bytes + section_bytes() + series * History::kBytes;
}

// The cgroup's files are dear, so they are read once a second, or when the process is growing fast
// enough to be killed within that.
void RecordFile::write_host(uint32_t unix_seconds, Occasion occasion) {
  const int64_t resident = HostMemory::resident_bytes();
  const bool is_growing = resident > past.resident_when_read + kFastGrowthBytes;
  if (is_growing || occasion != kTick || past.running_time >= past.next_host_read) {
    past.next_host_read = past.running_time + std::chrono::seconds(1);
    past.resident_when_read = resident;
    past.host_values = {HostMemory::available_bytes(), resident, past.host.cgroup_used_bytes(),
                        past.host.cgroup_limit_bytes()};
  }
  past.host_values[1] = resident;
  if (occasion == kFirst) past.host_history.write_all(file_, history_offset(0));
  past.host_history.add(unix_seconds, past.host_values, is_growing || occasion != kTick, file_,
                        history_offset(0));
}

// The profile is private, so the record gets what the metrics need of it.
void RecordFile::write_profile(Occasion occasion) {
  if (occasion == kFirst) return;
  if (!past.profile.update(devices_, occasion != kTick, past.running_time, is_steady_)) return;
  std::string entries;
  size_t shown = 0;
  for (size_t position = 0; position < devices_.size(); ++position) {
    const auto found = past.profile.devices.find(devices_[position]);
    if (found == past.profile.devices.end() || shown++ >= kDevicesWithModules) continue;
    for (const auto& kind : profile::kinds_of(found->second.peak)) {
      add_entry(entries, position, 0, kind.name, kind.bytes);
    }
    for (const auto& line : profile::lines_of(found->second.now)) {
      add_entry(entries, position, 1, line.name, line.bytes);
    }
    for (const auto& [name, bytes] : libraries::bytes_on(devices_[position])) {
      add_entry(entries, position, 2, name, bytes);
    }
  }
  file_.write(section_of(entries), history_offset(1 + devices_.size()));
}

bool RecordFile::take_question() noexcept { return file_.clear_mode(S_IXUSR); }

// The quick ticks take about 0.4% of a core. While a job is in the middle of steps that reach
// nothing new, most would only show one more instant of a step. The ledgers keep the extremes.
void RecordFile::note_tick() noexcept {
  constexpr int64_t kBusyAllocationsPerMs = 5;
  int64_t allocations = 0, sum_of_highs = HostMemory::highest_resident_bytes() / kFastGrowthBytes;
  for (const int device : devices_) {
    if (!ledger_of(device).is_used()) continue;
    const Figures now = ledger_of(device).read(kLifetimeWindow);
    allocations += now.allocations;
    sum_of_highs += now.peak_allocated_bytes + now.peak_reserved_bytes + now.ooms;
  }
  past.running_time += tick_period();
  const int64_t new_allocations = allocations - std::exchange(allocations_, allocations);
  const bool is_busy = new_allocations >= kBusyAllocationsPerMs * tick_period().count();
  const bool has_news = std::exchange(sum_of_highs_, sum_of_highs) != sum_of_highs;
  is_steady_ = is_busy && !has_news;
}

const char* RecordFile::write(Occasion occasion) noexcept try {
  if (occasion == kTick) note_tick();
  const bool has_modules = profile::shows_modules;
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const uint32_t unix_seconds = now.count() / 1'000'000'000;
  // The history takes up space only as it is written.
  if (occasion == kFirst) file_.cut_to(history_offset(1 + devices_.size()) + section_bytes());
  CheckedBytes frame;
  frame.add<uint32_t>(kCachingIsOff * caching_is_off | kHasModules * has_modules |
                      kHasExited * (occasion == kLast) |
                      kHasSummary * (profile_mode != ProfileMode::kOff) | kAnswers);
  frame.add(now.count());
  std::string modules;
  size_t devices_with_modules = 0;
  for (size_t position = 0; position < devices_.size(); ++position) {
    Ledger& ledger = ledger_of(devices_[position]);
    const auto [found, is_new] = past.devices.try_emplace(devices_[position]);
    auto& [recent, history] = found->second;
    if (is_new) ledger.restart_window(kTickWindow);
    Figures figures;
    Details details;
    const Tick tick = ledger.end_tick(figures, details);
    const Extremes& seen = tick.extremes;
    recent.add(Recent::Clock::now(), tick);
    recent.fill(details);
    frame.add(figures);
    frame.add(details);
    if (!ledger.is_used()) continue;
    if (has_modules && devices_with_modules++ < kDevicesWithModules) {
      const Moment sites = profile::read(devices_[position], Composition::kNow);
      for (const auto& module : profile::modules_of(sites, kModulesShown)) {
        add_entry(modules, position, uint8_t(module.phase), module.name, module.bytes);
      }
    }
    if (occasion == kFirst) history.write_all(file_, history_offset(1 + position));
    history.add(
        unix_seconds,
        {seen.floor_allocated, seen.peak.allocated, seen.peak.reserved, figures.graph_pool_bytes},
        occasion != kTick, file_, history_offset(1 + position));
  }
  write_host(unix_seconds, occasion);
  std::string bytes = frame.sealed();
  if (has_modules) bytes += section_of(modules);
  const char* const failure = file_.write(bytes, offset_);
  if (failure == nullptr) write_profile(occasion);
  return failure;
} catch (const std::bad_alloc&) {
  return "the host is out of memory";
}

}  // namespace memwatch
