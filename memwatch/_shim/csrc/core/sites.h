// The sites that blocks are charged to, with their stacks, frames and texts, each stored once.
//
// The tables only grow, and never move. So anyone who has an id may read it with no lock, while the
// caller of an intern() must keep other callers out. At its limit, intern() throws Full.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include "core/charge.h"

namespace memwatch::sites {

using TextId = uint32_t;  // 0 is empty
using FrameId = uint32_t;
using StackId = uint32_t;  // 0 is empty

// As in memwatch/_record/profile.py.
enum class Kind : uint8_t { kParameters, kGradients, kState, kActivations, kTemporaries, kOther };
constexpr const char* kKindNames[] = {"parameters",  "gradients",   "optimizer state",
                                      "activations", "temporaries", "other"};

struct Frame {
  TextId file, function;
  int32_t line;
  uint32_t is_library;  // torch's, the standard library's or a compiler's output
};

struct Stack {
  StackId outer;
  FrameId frame;
};

struct Site {
  StackId stack;
  TextId module, phase;
  Kind first_kind;
  bool is_ignored;  // by memory tests: it is a compiler's, or a workspace
  // A hash of the C++ code that asked, so that a workspace and a tensor of one line are two sites.
  uint16_t caller;
};

// The first sites, after one named "(other)" for each kind.
enum : SiteId { kSmallBlocks = 7, kOlderBlocks, kOlderAndSmallBlocks, kFirstOfTheJob };
constexpr SiteId other_of(Kind kind) { return 1 + static_cast<SiteId>(kind); }

struct Full : std::exception {};

TextId intern(std::string_view text);
FrameId intern(const Frame& frame);
StackId intern(const Stack& stack);
SiteId intern(const Site& site);

std::string_view text_of(TextId text) noexcept;
const Frame& frame_of(FrameId frame) noexcept;
const Stack& stack_of(StackId stack) noexcept;
const Site& site_of(SiteId site) noexcept;

// What a site's blocks are for can come out later, and then holds for its past too.
Kind kind_of(SiteId site) noexcept;
void set_kind(SiteId site, Kind kind) noexcept;

// The innermost frame that is not a library's, or else the innermost.
const Frame& users_frame_of(SiteId site) noexcept;
// That frame as "file.py:88".
std::string line_of(SiteId site);

}  // namespace memwatch::sites
