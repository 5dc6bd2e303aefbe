// The blocks of which only a size and a charge are kept, in at most 64 bytes each.
//
// Open addressing, since a node for each block would cost more memory than that, and a malloc.
#pragma once

#include <cstdint>
#include <vector>

#include "base/branches.h"
#include "core/charge.h"

namespace memwatch {

struct PackedBlock {
  static constexpr int64_t kMaxBytes = (int64_t{1} << 47) - 1;

  const void* address;
  uint64_t size : 47, site : 16, is_sampled : 1;
  int64_t birth;

  static PackedBlock of(const void* address, int64_t size, Charge charge) noexcept {
    return {address, uint64_t(size), charge.site, charge.is_sampled, charge.birth};
  }
  Charge charge() const noexcept { return {SiteId(site), bool(is_sampled), 0, birth}; }
};

class PackedBlocks {
 public:
  size_t size() const noexcept { return count_; }

  void prefetch(const void* address) const noexcept {
    __builtin_prefetch(slots_.data() + home_of(address), 1);
  }

  PackedBlock* find(const void* address) noexcept {
    if (unlikely(count_ == 0)) return nullptr;
    PackedBlock& slot = slot_for(address);
    return slot.address ? &slot : nullptr;
  }

  // Returns false if the address is listed. Throws, and changes nothing, if the host is out of
  // memory.
  bool add(PackedBlock block) {
    const size_t room = slots_.size();
    if (unlikely(5 * count_ >= 4 * room)) resize(std::max(kFewestSlots, 2 * room));
    if (unlikely(room > kSlotsKept && 8 * count_ < room)) resize(room / 2);
    PackedBlock& slot = slot_for(block.address);
    if (unlikely(slot.address != nullptr)) return false;
    slot = block;
    return ++count_;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const PackedBlock& slot : slots_) {
      if (slot.address) visit(slot);
    }
  }

  // Later slots move back into the gap, so that a search can stop at the first empty one.
  void erase(PackedBlock* slot) noexcept {
    size_t gap = slot - slots_.data();
    for (size_t next = (gap + 1) & mask_; unlikely(slots_[next].address != nullptr);
         next = (next + 1) & mask_) {
      if (((next - home_of(slots_[next].address)) & mask_) < ((next - gap) & mask_)) continue;
      slots_[gap] = slots_[next];
      gap = next;
    }
    slots_[gap].address = nullptr;
    --count_;
  }

 private:
  static constexpr size_t kFewestSlots = 1 << 10, kSlotsKept = 1 << 16;

  size_t home_of(const void* address) const noexcept {
    uint64_t hash = reinterpret_cast<uintptr_t>(address) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;  // once would cluster evenly spaced blocks
    return hash >> 32 & mask_;
  }

  PackedBlock& slot_for(const void* address) noexcept {
    size_t place = home_of(address);
    while (unlikely((slots_[place].address != nullptr) & (slots_[place].address != address))) {
      place = (place + 1) & mask_;
    }
    return slots_[place];
  }

  [[gnu::noinline]] void resize(size_t room) {
    std::vector<PackedBlock> earlier(room);
    earlier.swap(slots_);
    mask_ = room - 1;
    for (const PackedBlock& block : earlier) {
      if (block.address) slot_for(block.address) = block;
    }
  }

  std::vector<PackedBlock> slots_;
  size_t count_ = 0, mask_ = 0;
};

}  // namespace memwatch
