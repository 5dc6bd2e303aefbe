// The table of one device's live blocks. Its ledger owns it, and the ledger's lock guards it.
//
// A block is listed only if something will ask about it, so an ordinary CUDA allocation skips it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/labels.h"

namespace memwatch {

using PoolId = std::pair<unsigned long long, unsigned long long>;
constexpr PoolId kNoPool{0, 0};

struct Block {
  int64_t size = 0;  // what the allocator gave
  int64_t requested_bytes = 0;
  Account account = kNoAccount;

  // For the release of graph pools.
  uint32_t thread = 0;
  PoolId pool = kNoPool;
  uint64_t born = 0;      // by the clock of captures
  bool is_older = false;  // than counting
  bool has_external_stream = false;

  // For the ledger's observer.
  bool is_ignored = false;
  uint32_t place = 0;
  int64_t serial = 0;
};

class BlockTable {
 public:
  size_t size() const noexcept { return blocks_.size(); }
  Block* find(const void* address) noexcept {
    const auto found = blocks_.find(address);
    return found == blocks_.end() ? nullptr : &found->second;
  }

  // The address must not be listed. Throws, and changes nothing, if the host is out of memory.
  Block& add(const void* address, const Block& block) {
    auto node = spare_count_ > 0 ? std::move(spares_[--spare_count_]) : Map::node_type();
    if (node) node.key() = address;
    Block& listed = node ? blocks_.insert(std::move(node)).position->second : blocks_[address];
    return listed = block;
  }

  std::optional<Block> take(const void* address) noexcept {
    auto node = blocks_.extract(address);
    if (!node) return std::nullopt;
    const Block block = node.mapped();
    if (spare_count_ < spares_.size()) spares_[spare_count_++] = std::move(node);
    return block;
  }

  auto begin() const noexcept { return blocks_.begin(); }
  auto end() const noexcept { return blocks_.end(); }

 private:
  using Map = std::unordered_map<const void*, Block>;

  Map blocks_;
  std::array<Map::node_type, 32> spares_;  // which save most allocations a malloc of their own
  size_t spare_count_ = 0;
};

}  // namespace memwatch
