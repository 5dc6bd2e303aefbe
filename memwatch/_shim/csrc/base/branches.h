// Between two allocations, torch's own work pushes the shim out of the CPU's caches and branch
// predictors, and each jump that is taken then costs a miss. These keep the common path straight.
#pragma once

namespace memwatch {

[[gnu::always_inline]] inline bool likely(bool condition) noexcept {
  return __builtin_expect(condition, true);
}

[[gnu::always_inline]] inline bool unlikely(bool condition) noexcept {
  return __builtin_expect(condition, false);
}

}  // namespace memwatch
