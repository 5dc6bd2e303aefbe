// The parts of a job's work, by which sites and the timeline's spans are told apart.
#pragma once

#include <cstdint>

namespace memwatch {

// The record stores these numbers. See memwatch/_record/statistics.py.
enum class Phase : uint8_t {
  kNone,
  kForward,
  kBackward,
  kOptimizer,
  kScope,
  kGraph,
  kRecompute,
  kCapture
};
constexpr const char* kPhaseNames[] = {"",      "forward", "backward",  "optimizer",
                                       "scope", "graph",   "recompute", "graph capture"};
// A span has one of the phases before this number.
constexpr uint32_t kSpanPhases = static_cast<uint32_t>(Phase::kRecompute);

}  // namespace memwatch
