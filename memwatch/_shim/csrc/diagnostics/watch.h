// One device's blocks during a test: its peak without workspaces, and who held memory then.
//
// New blocks count at their requested size, since the cache may hand out a larger block or not,
// depending on earlier tests. The ledger's lock guards it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <vector>

#include "core/blocks.h"
#include "diagnostics/origins.h"

namespace memwatch {

class Watch {
 public:
  // memwatch/_shim/inspecting.py reads these.
  struct Block {
    int64_t address;  // 0 once it has been freed
    int64_t bytes;
    int64_t serial;
    int64_t place;
    int64_t account;
  };

  // Positive bytes allocate the block, and negative ones free it.
  void change(const void* address, int64_t bytes) {
    if (bytes > 0) {
      const origins::Origin origin = std::exchange(origins::current, {});
      if (origin.is_excused) return excuse(address);
      const Block block{reinterpret_cast<int64_t>(address),
                        origin.requested_bytes > 0 ? origin.requested_bytes : bytes, ++serial_,
                        origin.place, payer.now()};
      live_[address] = block;
      level_ += block.bytes;
      if (level_ > pending_.bytes) pending_ = {level_, serial_, freed_.size()};
    } else if (const auto found = live_.find(address); found != live_.end()) {
      level_ -= found->second.bytes;
      const bool was_at_a_peak = found->second.serial <= std::max(peak_.serial, pending_.serial);
      if (was_at_a_peak) freed_.push_back(found->second);
      live_.erase(found);
    } else if (bytes < 0 && excused_.erase(address) == 0) {
      level_ += bytes;
    }
  }

  // The block is a library's, and from now on counts for nothing.
  void excuse(const void* address) {
    excused_.insert(address);
    if (const auto found = live_.find(address); found != live_.end()) {
      level_ -= found->second.bytes;
      if (found->second.serial <= pending_.serial) pending_.bytes -= found->second.bytes;
      live_.erase(found);
    }
  }

  // A workspace is known as one only after it has been allocated. So a high counts only now, when
  // the workspaces have been excused.
  void settle() {
    if (pending_.bytes > peak_.bytes) {
      freed_.erase(freed_.begin(), freed_.begin() + pending_.freed_before);
      peak_ = pending_;
    } else if (pending_.serial > peak_.serial) {
      const auto came_later = [&](const Block& block) { return block.serial > peak_.serial; };
      const auto first = freed_.begin() + pending_.freed_before;
      freed_.erase(std::remove_if(first, freed_.end(), came_later), freed_.end());
    }
    pending_ = peak_;
  }

  void restart_peak() {
    level_ = 0;
    pending_ = peak_ = {0, serial_, 0};
    freed_.clear();
  }

  int64_t peak_bytes() const { return peak_.bytes; }

  std::vector<Block> blocks(bool at_peak) const {
    std::vector<Block> result;
    if (at_peak) result = freed_;
    for (Block& block : result) block.address = 0;
    for (const auto& [address, block] : live_) {
      if (!at_peak || block.serial <= peak_.serial) result.push_back(block);
    }
    return result;
  }

 private:
  struct High {
    int64_t bytes = 0;
    int64_t serial = 0;
    size_t freed_before = 0;
  };

  ska::flat_hash_map<const void*, Block> live_;
  ska::flat_hash_set<const void*> excused_;
  std::vector<Block> freed_;  // since the peak, of those that were live at it
  int64_t serial_ = 0;
  int64_t level_ = 0;
  High peak_;
  High pending_;
};

}  // namespace memwatch
