// Turns a ledger's moments into profiles whose sites add up to the device's exact total.
#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "core/ledger.h"
#include "core/sites.h"

namespace memwatch::profile {

// Whether the process had allocated anything when profiling began.
inline std::atomic<bool> began_late{false};

// What the exact blocks leave of the total is known. Estimates that come to more are scaled down to
// it, and what they leave of it becomes a site of its own.
inline Moment balanced(Moment moment) {
  int64_t rest = moment.total_bytes, estimated = 0;
  for (const auto& [site, usage] : moment.sites)
    rest -= usage.bytes, estimated += usage.sampled_bytes;
  const bool is_too_much = estimated > rest;
  for (auto& [site, usage] : moment.sites) {
    int64_t share = std::exchange(usage.sampled_bytes, 0);
    if (is_too_much && share > 0) {
      const int64_t whole = std::exchange(estimated, estimated - share);
      share = __int128{share} * std::max<int64_t>(rest, 0) / whole;
    }
    usage.bytes += share, rest -= share;
  }
  const SiteId unknown = profile_mode != ProfileMode::kSampled ? sites::kOlderBlocks
                         : began_late                          ? sites::kOlderAndSmallBlocks
                                                               : sites::kSmallBlocks;
  if (rest > 0) moment.sites.emplace_back(unknown, Usage{rest});
  return moment;
}

inline Moment read(int device, Composition::View view) {
  return balanced(ledger_of(device).read_sites(view));
}

using Parts = std::vector<std::pair<std::string, int64_t>>;

// The `count` largest, and then all others as "(other)".
template <class NameOf>
Parts largest(const Moment& moment, size_t count, NameOf name_of) {
  std::map<std::string, int64_t> sums;
  for (const auto& [site, usage] : moment.sites) sums[name_of(site)] += usage.bytes;
  int64_t others = sums["(other)"];
  sums.erase("(other)");
  Parts parts(sums.begin(), sums.end());
  std::stable_sort(parts.begin(), parts.end(),
                   [](auto& a, auto& b) { return a.second > b.second; });
  for (; parts.size() > count; parts.pop_back()) others += parts.back().second;
  if (others > 0) parts.emplace_back("(other)", others);
  return parts;
}

inline Parts lines_of(const Moment& moment) { return largest(moment, 10, sites::line_of); }

inline Parts kinds_of(const Moment& moment) {
  return largest(moment, std::size(sites::kKindNames),
                 [](SiteId site) { return sites::kKindNames[int(sites::kind_of(site))]; });
}

}  // namespace memwatch::profile
