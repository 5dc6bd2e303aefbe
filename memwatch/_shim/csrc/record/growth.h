// Which of one device's sites keep growing, from each one's lowest bytes in successive stretches.
#pragma once

#include <map>

#include "core/composition.h"

namespace memwatch {

class Growth {
 public:
  void add(const Moment& floors) {
    ++stretches_;
    std::map<SiteId, Track> next;  // a site that has held nothing, however briefly, starts afresh
    for (const auto& [site, floor] : floors.sites) {
      Track& track = next[site] = tracks_.try_emplace(site, Track{floor.bytes}).first->second;
      if (floor.bytes > track.highest && track.highest > 0)
        ++track.rises, track.rose_at = stretches_;
      track.highest = std::max(track.highest, track.latest = floor.bytes);
    }
    tracks_.swap(next);
    moment_ = {0, floors.unix_ns, floors.step};
  }

  // One rise may be the rest of a model that was half built. And what stopped rising in the first
  // half of the process's life was a warm-up.
  Moment read() const {
    Moment grown = moment_;
    for (const auto& [site, track] : tracks_) {
      if (track.rises >= 2 && 2 * track.rose_at > stretches_ && track.latest > track.first) {
        grown.sites.emplace_back(site, Usage{track.latest - track.first});
      }
    }
    return grown;
  }

 private:
  struct Track {
    int64_t first, latest = 0, highest = 0;
    int64_t rises = 0, rose_at = 0;
  };

  std::map<SiteId, Track> tracks_;
  int64_t stretches_ = 0;
  Moment moment_;
};

}  // namespace memwatch
