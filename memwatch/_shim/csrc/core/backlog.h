// What a caching allocator has reported, and its ledger has yet to enter. The ledger's lock guards
// it.
//
// Between two allocations, torch's own work pushes the ledger's code and tables out of the CPU's
// caches. Entering a hundred reports in one loop costs a fraction of entering each as it comes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/charge.h"

namespace memwatch {

struct Report {
  int64_t bytes;        // the change in the allocator's total, or the size of a block to list
  const void* address;  // of a block that is freed or listed, if that is known
  SiteId site;
  bool is_sampled;
  bool is_listing;
  uint32_t thread;

  Charge charge() const noexcept { return {site, is_sampled, thread}; }
};

class Backlog {
 public:
  // There must be room.
  void add(int64_t bytes, const void* address, Charge charge, bool is_listing) noexcept {
    reports_[count_++] = {bytes,      address,      charge.site, charge.is_sampled,
                          is_listing, charge.thread};
  }
  bool is_empty() const noexcept { return count_ == 0; }
  bool is_full() const noexcept { return count_ == kRoom; }
  void clear() noexcept { count_ = 0; }

  const Report* begin() const noexcept { return reports_; }
  const Report* end() const noexcept { return reports_ + count_; }

 private:
  static constexpr size_t kRoom = 256;

  Report reports_[kRoom];  // left unset, so that an unused device's pages are never touched
  size_t count_ = 0;
};

}  // namespace memwatch
