#include "record/record_file.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "core/accounts.h"
#include "core/ledger.h"
#include "record/checked_bytes.h"
#include "record/history.h"
#include "record/host_memory.h"
#include "record/recent.h"

namespace memwatch {
namespace {

enum : uint32_t { kCachingIsOff = 1, kHasModules = 2, kHasExited = 4 };
constexpr size_t kModulesShown = 20;
// As in memwatch/_record/layout.py: room for a device's entries, and for so many devices'.
constexpr size_t kModuleRoom = (kModulesShown + 1) * (12 + labels::kMaxBytes);
constexpr size_t kDevicesWithModules = 16;

struct DevicePast {
  Recent recent;
  History history;
};

struct Past {
  std::map<int, DevicePast> devices;
  HostMemory host;
  History host_history;
  History::Values host_values{};
  uint32_t host_read_seconds = 0;
  int64_t resident_when_read = 0;
};
Past& past = *new Past;

void keep_largest(std::vector<Balance>& balances) {
  if (balances.size() <= kModulesShown) return;
  const auto first_other = balances.begin() + kModulesShown;
  std::nth_element(balances.begin(), first_other, balances.end(),
                   [](const Balance& a, const Balance& b) { return a.bytes > b.bytes; });
  Balance others{account_of(kOthers, Phase::kNone), 0};
  for (auto each = first_other; each != balances.end(); ++each) others.bytes += each->bytes;
  balances.resize(kModulesShown);
  balances.push_back(others);
}

void add_modules(std::string& modules, uint16_t position, std::vector<Balance> balances) {
  keep_largest(balances);
  for (const auto& [account, bytes] : balances) {
    const std::string& name = labels::text_of(account / kPhases);
    struct [[gnu::packed]] {
      int64_t bytes;
      uint16_t position;
      uint8_t phase;
      uint8_t name_size;
    } const head{bytes, position, static_cast<uint8_t>(account % kPhases),
                 static_cast<uint8_t>(name.size())};
    modules.append(reinterpret_cast<const char*>(&head), sizeof head).append(name);
  }
}

}  // namespace

RecordFile::RecordFile(int descriptor, int64_t offset, std::vector<int> devices)
    : file_(descriptor), offset_(offset), devices_(std::move(devices)) {}

void RecordFile::set_cgroup(std::string folder) { past.host = HostMemory(std::move(folder)); }
void RecordFile::forget_parents_past() { new (&past) Past; }  // it may be half changed

// The host's series comes first.
int64_t RecordFile::history_offset(size_t series) const {
  const size_t frame_bytes = 16 + devices_.size() * (sizeof(Figures) + sizeof(Details));
  const size_t module_bytes = 8 + std::min(devices_.size(), kDevicesWithModules) * kModuleRoom;
  return offset_ + frame_bytes + module_bytes + series * History::kBytes;
}

// The cgroup's files are dear, so they are read once a second, or when the process is growing fast
// enough to be killed within that.
void RecordFile::write_host(uint32_t unix_seconds, Occasion occasion) {
  const int64_t resident = HostMemory::resident_bytes();
  const bool is_growing = resident > past.resident_when_read + (16 << 20);
  if (is_growing || unix_seconds != past.host_read_seconds) {
    past.host_read_seconds = unix_seconds;
    past.resident_when_read = resident;
    past.host_values = {HostMemory::available_bytes(), resident, past.host.cgroup_used_bytes(),
                        past.host.cgroup_limit_bytes()};
  }
  past.host_values[1] = resident;
  if (occasion == kFirst) past.host_history.write_all(file_, history_offset(0));
  past.host_history.add(unix_seconds, past.host_values, is_growing || occasion != kTick, file_,
                        history_offset(0));
}

const char* RecordFile::write(Occasion occasion) noexcept try {
  const bool has_modules = is_charging;
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const uint32_t unix_seconds = now.count() / 1'000'000'000;
  // The history takes up space only as it is written.
  if (occasion == kFirst) file_.cut_to(history_offset(1 + devices_.size()));
  CheckedBytes frame;
  frame.add<uint32_t>(kCachingIsOff * caching_is_off | kHasModules * has_modules |
                      kHasExited * (occasion == kLast));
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
    std::vector<Balance> balances;
    const Tick tick = ledger.end_tick(figures, details, balances);
    const Extremes& seen = tick.extremes;
    recent.add(Recent::Clock::now(), tick);
    recent.fill(details);
    frame.add(figures);
    frame.add(details);
    if (!ledger.is_used()) continue;
    if (devices_with_modules++ < kDevicesWithModules) {
      add_modules(modules, position, std::move(balances));
    }
    if (occasion == kFirst) history.write_all(file_, history_offset(1 + position));
    history.add(
        unix_seconds,
        {seen.floor_allocated, seen.peak.allocated, seen.peak.reserved, figures.graph_pool_bytes},
        occasion != kTick, file_, history_offset(1 + position));
  }
  write_host(unix_seconds, occasion);
  std::string bytes = frame.sealed();
  if (has_modules) {
    CheckedBytes section;
    section.add<uint32_t>(modules.size());
    section.add_text(modules);
    bytes += section.sealed();
  }
  return file_.write(bytes, offset_);
} catch (const std::bad_alloc&) {
  return "the host is out of memory";
}

}  // namespace memwatch
