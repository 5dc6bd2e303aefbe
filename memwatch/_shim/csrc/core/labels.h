// The names of modules and scopes, by number, and the accounts that memory is charged to.
#pragma once

#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>

namespace memwatch {

using Label = uint32_t;

// The first labels. memwatch/_shim/library.py knows kNoModule and kGraphCapture.
enum : Label { kNoModule, kGraphCapture, kGraphReplay, kOverwrittenReplay, kBackward, kOthers };

enum class Phase : uint8_t { kNone, kForward, kBackward, kOptimizer, kScope, kGraph };
constexpr const char* kPhaseNames[] = {"", "forward", "backward", "optimizer", "scope", "graph"};
constexpr uint32_t kPhases = std::size(kPhaseNames);

using Account = uint32_t;
constexpr Account kNoAccount = 0;
constexpr Account account_of(Label label, Phase phase) {
  return label * kPhases + static_cast<uint32_t>(phase);
}

namespace labels {

constexpr size_t kMaxBytes = 200;

// The same text gives the same label. Once the table is full, a new text gives kOthers; that comes
// sooner for a scope, since a job may give each step's scope a name of its own.
Label intern(std::string_view text, bool is_scope);
const std::string& text_of(Label label) noexcept;

}  // namespace labels
}  // namespace memwatch
