// The names of the timeline's spans, by number.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/phase.h"

namespace memwatch {

using Label = uint32_t;

// The first labels. memwatch/_shim/library.py knows kNoModule.
enum : Label { kNoModule, kGraphCapture, kGraphReplay, kOverwrittenReplay, kBackward, kOthers };

namespace labels {

constexpr size_t kMaxBytes = 200;

// The same text gives the same label. Once the table is full, a new text gives kOthers; that comes
// sooner for a scope, since a job may give each step's scope a name of its own.
Label intern(std::string_view text, bool is_scope);
const std::string& text_of(Label label) noexcept;

}  // namespace labels
}  // namespace memwatch
