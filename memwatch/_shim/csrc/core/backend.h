// Memory spaces, and the back ends that report their blocks to the ledgers.
//
// A process has one kind of accelerator, whose devices are the spaces from 0 up, as torch numbers
// them. The spaces in the host's memory are below 0, and each has a back end of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/fields.h"

namespace memwatch {

constexpr int kMaxHostSpaces = 4;
constexpr int kMaxDevices = 128;  // as in memwatch/_backends/backend.py

constexpr bool is_on_host(int space) noexcept { return space < 0; }

// The free bytes in one segment of a cache, and what keeps the segment from being given back.
struct Gap {
  int64_t free_bytes;
  int64_t stream;
  int64_t is_large, is_expandable;
  int64_t used_bytes;
  int64_t site;  // of its largest block in use

  MEMWATCH_FIELDS(free_bytes, stream, is_large, is_expandable, used_bytes, site)
};

// What one library has taken outside the allocator, at one line.
struct OutsidePart {
  std::string name;
  int64_t site;
  int64_t size_bytes;

  MEMWATCH_FIELDS(name, site, size_bytes)
};

// What the driver charges the process on one device, beyond the allocator's reserved bytes.
struct Outside {
  std::optional<int64_t> total_bytes{};  // if the driver says
  std::vector<OutsidePart> parts{};

  MEMWATCH_FIELDS(total_bytes, parts)
};

// The defaults suit an allocator with no cache. No allocation or free calls these methods.
struct Backend {
  constexpr Backend(const char* its_name, int its_first_space, int torchs_device_type)
      : name(its_name), first_space(its_first_space), device_type(torchs_device_type) {}

  // True if the job has put in an allocator of its own, so that the ledgers see nothing.
  virtual bool is_displaced() const noexcept { return false; }
  // From now on, each report to a ledger must say which block it is about.
  virtual void identify_blocks() const {}
  // Marks the blocks that torch keeps for its libraries, which belong to no line or test.
  virtual void note_workspaces() const {}

  // Brings the ledgers up to date for a reader, where they can lag behind the allocator.
  virtual void catch_up() const {}

  // For the figures that an allocator gives only when it is asked.
  virtual void start_sampling() const {}
  virtual void sample_now() const {}
  virtual void stop_sampling() const {}

  virtual Outside outside(int /*space*/) const { return {}; }

  // For OOM reports.
  virtual std::vector<Gap> gaps(int /*space*/) const { return {}; }
  virtual int64_t current_stream(int /*space*/) const { return 0; }
  virtual bool has_expandable_segments() const { return false; }

  const char* const name;
  const int first_space;
  const int device_type;  // the c10::DeviceType of its tensors
};

inline std::atomic<const Backend*> backends[kMaxHostSpaces + 1];

// Call before the back end's first report.
inline void add_backend(const Backend& backend) noexcept {
  backends[kMaxHostSpaces + backend.first_space] = &backend;
}

// Until its back end has been added, a space has one that does nothing.
inline const Backend& backend_of(int space) noexcept {
  static constexpr Backend kAbsent("", 0, -1);
  const Backend* const backend = backends[kMaxHostSpaces + std::min(space, 0)];
  return backend != nullptr ? *backend : kAbsent;
}

template <class Action>
void for_each_backend(Action action) {
  for (const Backend* backend : backends) {
    if (backend != nullptr) action(*backend);
  }
}

inline std::string space_name(int space) {
  const std::string name = backend_of(space).name;
  return is_on_host(space) ? name : name + ":" + std::to_string(space);
}

}  // namespace memwatch
