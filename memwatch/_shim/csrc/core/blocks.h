// The table of one device's live blocks. Its ledger owns it, and the ledger's lock guards it.
//
// A block is listed only if something will ask about it. Most are asked only for their size and
// charge, and are kept packed.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/packed_blocks.h"

namespace memwatch {

using PoolId = std::pair<unsigned long long, unsigned long long>;
constexpr PoolId kNoPool{0, 0};

struct Block {
  int64_t size = 0;  // what the allocator gave
  int64_t requested_bytes = 0;
  Charge charge{};

  // For the release of graph pools.
  uint32_t thread = 0;
  PoolId pool = kNoPool;
  uint64_t born = 0;      // by the clock of captures
  bool is_older = false;  // than counting
  bool has_external_stream = false;

  // For the ledger's observer.
  bool is_ignored = false;
  int64_t serial = 0;
};

class BlockTable {
 public:
  PackedBlocks packed;

  size_t size() const noexcept { return packed.size() + whole_.size(); }
  bool has_any_whole() const noexcept { return !whole_.empty(); }
  bool has_whole(const void* address) const noexcept {
    return unlikely(!whole_.empty()) && whole_.count(address) != 0;
  }
  bool has(const void* address) noexcept { return packed.find(address) || has_whole(address); }

  // An empty one if it is not listed.
  Block copy_of(const void* address) noexcept {
    if (const PackedBlock* const slot = packed.find(address)) return unpacked(*slot);
    return has_whole(address) ? whole_[address] : Block{};
  }

  template <class Visit>
  void for_each(Visit visit) const {
    packed.for_each([&](const PackedBlock& slot) { visit(unpacked(slot)); });
    for (const auto& [address, block] : whole_) visit(block);
  }

  // A packed block is kept whole from here on. Throws if the host is out of memory.
  Block* find(const void* address) {
    if (PackedBlock* const slot = packed.find(address)) {
      add(address, unpacked(*slot));
      packed.erase(slot);
    }
    return has_whole(address) ? &whole_[address] : nullptr;
  }

  // The address must not be listed. Throws, and changes nothing, if the host is out of memory.
  Block& add(const void* address, const Block& block) { return whole_[address] = block; }

  std::optional<Block> take(const void* address) noexcept {
    if (PackedBlock* const slot = packed.find(address)) {
      const Block block = unpacked(*slot);
      packed.erase(slot);
      return block;
    }
    const auto node = whole_.empty() ? Map::node_type() : whole_.extract(address);
    return node ? std::optional(node.mapped()) : std::nullopt;
  }

  // Over those that are kept whole.
  auto begin() const noexcept { return whole_.begin(); }
  auto end() const noexcept { return whole_.end(); }

 private:
  using Map = std::unordered_map<const void*, Block>;

  static Block unpacked(const PackedBlock& slot) noexcept {
    return {int64_t(slot.size), int64_t(slot.size), slot.charge()};
  }

  Map whole_;
};

}  // namespace memwatch
