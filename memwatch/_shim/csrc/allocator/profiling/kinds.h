// Corrects the kind of a live block, whose purpose can come out only after it has been allocated.
#pragma once

#include "allocator/profiling/site_finder.h"
#include "core/ledger.h"

namespace memwatch::kinds {

// For a parameter or a workspace, whose site makes nothing else.
inline void set_for_site_of(Ledger& ledger, const void* address, sites::Kind kind) noexcept {
  const SiteId site = ledger.block_at(address).charge.site;
  if (!sites::set_kind(site, kind)) return;
  for_each_used_ledger([&](Ledger& each) {
    each.with_composition([&](Composition& composition) { composition.update_scaling(site); });
  });
}

// For the block alone, since one line loads a checkpoint's weights and its optimizer state.
inline void set_for_block(Ledger& ledger, const void* address, sites::Kind kind) {
  const SiteId site = ledger.block_at(address).charge.site;
  if (site < sites::kFirstOfTheJob || sites::kind_of(site) != sites::Kind::kOther) return;
  ledger.move_to_site(address, site_finder::with_kind(site, kind));
}

}  // namespace memwatch::kinds
