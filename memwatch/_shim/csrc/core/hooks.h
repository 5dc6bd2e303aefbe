// How the lower layers call out to the record, the timeline and the diagnostics, of which they know
// nothing. api/ sets these, and each is null until something needs it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace memwatch {

struct Amounts {
  int64_t allocated;
  int64_t reserved;
  int64_t graph_pools;
};

template <class... Arguments>
class Hook {
 public:
  using Function = void (*)(Arguments...);

  void set(Function function) noexcept { function_ = function; }
  explicit operator bool() const noexcept { return function_.load(std::memory_order_relaxed); }
  void operator()(Arguments... arguments) const {
    if (const Function function = function_.load(std::memory_order_acquire)) function(arguments...);
  }

 private:
  std::atomic<Function> function_{nullptr};
};

struct Hooks {
  // Under the space's ledger lock.
  Hook<int /*space*/, const Amounts&, int64_t /*peak allocated*/> levels_changed;
  // Outside every allocator lock.
  Hook<int /*space*/, size_t /*requested bytes*/, size_t /*free bytes*/> out_of_memory;
};
inline Hooks hooks;

}  // namespace memwatch
