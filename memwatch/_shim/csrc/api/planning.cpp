// What the library exports for `memwatch plan`.
#include <stdexcept>

#include "api/bridge.h"
#include "core/ledger.h"
#include "diagnostics/block_trace.h"

namespace memwatch::api {
namespace {

// stop_tracking() ends it.
void start_block_trace(int space) {
  if (is_observed) {
    throw std::runtime_error("A plan cannot be made inside a memory test or another plan.");
  }
  backend_of(space).identify_blocks();
  ledger_of(space).set_observer(std::make_unique<BlockTrace>());
  is_observed = true;
}

// The events since the last call.
Bytes take_block_trace(int space) {
  std::vector<BlockTrace::Event> events;
  ledger_of(space).with_blocks([&](BlockTable&, BlockObserver* observer) {
    if (auto* const trace = dynamic_cast<BlockTrace*>(observer)) events = trace->take();
  });
  return {{reinterpret_cast<const char*>(events.data()), events.size() * sizeof events[0]}};
}

// Its number in the trace, and its size. Both are 0 if the ledger does not list the block.
std::tuple<int64_t, int64_t> traced_block(int space, const void* address) {
  const Block block = ledger_of(space).block_at(address);
  return {BlockTrace::number_of(block), block.size};
}

MEMWATCH_EXPORT(start_block_trace, start_block_trace, Gil::kReleased);
MEMWATCH_EXPORT(take_block_trace, take_block_trace, Gil::kHeld);
MEMWATCH_EXPORT(traced_block, traced_block, Gil::kHeld);

}  // namespace
}  // namespace memwatch::api
