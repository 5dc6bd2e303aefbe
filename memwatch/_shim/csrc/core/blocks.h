// The table of one device's live blocks. Its ledger owns it, and the ledger's lock guards it.
//
// A block is listed only if something will ask about it, so an ordinary CUDA allocation skips it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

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

struct Balance {
  Account account;
  int64_t bytes;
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
    if (block.account >= totals_.size()) totals_.resize(block.account + 1);
    auto node = spare_count_ > 0 ? std::move(spares_[--spare_count_]) : Map::node_type();
    if (node) node.key() = address;
    Block& listed = node ? blocks_.insert(std::move(node)).position->second : blocks_[address];
    totals_[block.account] += block.size;
    return listed = block;
  }

  std::optional<Block> take(const void* address) noexcept {
    auto node = blocks_.extract(address);
    if (!node) return std::nullopt;
    const Block block = node.mapped();
    totals_[block.account] -= block.size;
    if (spare_count_ < spares_.size()) spares_[spare_count_++] = std::move(node);
    return block;
  }

  auto begin() const noexcept { return blocks_.begin(); }
  auto end() const noexcept { return blocks_.end(); }

  // They add up to `allocated_bytes`, since what is charged to nobody else goes to kNoAccount.
  std::vector<Balance> balances(int64_t allocated_bytes) const {
    std::vector<Balance> result;
    for (Account account = kNoAccount + 1; account < totals_.size(); ++account) {
      if (totals_[account] != 0) result.push_back({account, totals_[account]});
      allocated_bytes -= totals_[account];
    }
    if (allocated_bytes != 0) result.push_back({kNoAccount, allocated_bytes});
    return result;
  }

 private:
  using Map = std::unordered_map<const void*, Block>;

  Map blocks_;
  std::array<Map::node_type, 32> spares_;  // which save most allocations a malloc of their own
  size_t spare_count_ = 0;
  std::vector<int64_t> totals_;
};

}  // namespace memwatch
