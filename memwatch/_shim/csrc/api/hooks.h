// Sends what the lower layers report on to the record, the timeline, NVTX and the OOM reporter.
#pragma once

#include "core/events.h"
#include "core/hooks.h"
#include "core/ledger.h"
#include "record/publisher.h"
#include "timeline/nvtx.h"
#include "timeline/timeline.h"

namespace memwatch {

inline void show_levels(int device, const Amounts& amounts, int64_t peak_bytes) {
  if (events::is_on) events::add_levels(device, amounts);
  if (nvtx::is_on) nvtx::sample(device, amounts, peak_bytes);
}

inline void show_pool_release(int device, int64_t bytes) {
  events::add_incident(events::Event::kPoolRelease, device, bytes);
  if (nvtx::is_on) nvtx::mark("graph pool released");
}

// It is written out at once, since the process may not live to see another tick.
inline void publish_oom(int device, size_t requested_bytes) {
  events::add_incident(events::Event::kOom, device, requested_bytes);
  if (nvtx::is_on) nvtx::mark("out of memory");
  publisher::publish_now();
  timeline::write_now();
}

}  // namespace memwatch
