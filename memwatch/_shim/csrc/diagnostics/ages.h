// How old each site's live blocks are, which tells what earlier steps have left behind.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "base/fields.h"
#include "core/ledger.h"

namespace memwatch::ages {

// A birth is the device's count of allocations.
struct Row {
  int64_t site;
  int64_t first_birth, last_birth;
  int64_t size_bytes, largest_bytes;
  int64_t earlier_bytes;  // from before the last optimizer step ended

  MEMWATCH_FIELDS(site, first_birth, last_birth, size_bytes, largest_bytes, earlier_bytes)
};

inline std::vector<Row> read(Ledger& ledger, int64_t last_step_end) {
  std::map<SiteId, Row> by_site;
  ledger.with_blocks([&](BlockTable& table, BlockObserver*) {
    table.for_each([&](const Block& block) {
      const SiteId site = block.charge.site;
      const int64_t bytes = block.charge.weight_of(block.size);
      Row& row = by_site.try_emplace(site, Row{site, block.birth, 0, 0, 0, 0}).first->second;
      row.first_birth = std::min(row.first_birth, block.birth);
      row.last_birth = std::max(row.last_birth, block.birth);
      row.size_bytes += bytes;
      row.largest_bytes = std::max(row.largest_bytes, block.size);
      if (block.birth <= last_step_end) row.earlier_bytes += bytes;
    });
  });
  std::vector<Row> rows;
  for (const auto& [site, row] : by_site) rows.push_back(row);
  return rows;
}

}  // namespace memwatch::ages
