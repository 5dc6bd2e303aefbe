// Keeps the facts of the latest OOM, and has Python report it before the exception unwinds the job.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/composition.h"
#include "core/floors.h"
#include "diagnostics/native_stack.h"
#include "figures.h"

namespace memwatch::ooms {

struct Facts {
  int64_t device = 0;
  int64_t requested_bytes = 0;
  int64_t free_bytes = 0;
  int64_t unix_ns = 0;
  int64_t thread = 0;
  int64_t is_in_backward = 0;
  int64_t is_likely_retried = 0;  // by torch itself, with a smaller request
  int64_t tensor_bytes = 0;  // what was asked for, before the allocator rounded it up to a segment
  int64_t site = 0;
  int64_t stream = 0;
  int64_t is_recorded = 0;  // whether autograd was recording on the thread that asked
  int64_t has_expandable_segments = 0;
  int64_t kept_bytes = 0;  // of activations that have outlived their steps
  Steps::Ends step_ends{};
  Figures figures;
  Details details;
  Floors::Table floors;
};

struct Oom {
  Facts facts;
  Moment now, allocated, highs;
  NativeStack stack{};  // of the thread that asked
};

// The device as it is, with no request.
Oom read(int device);

// Null stops the reports.
using Reporter = void (*)();
void set_reporter(Reporter reporter) noexcept;

// Call outside every allocator lock.
void note(int device, size_t requested_bytes, size_t free_bytes);

// Whether the thread that ran out of memory is still held up for its report.
bool is_waiting() noexcept;

// The OOM that is being reported, or the latest that has not been.
std::optional<Oom> take(bool being_reported) noexcept;

}  // namespace memwatch::ooms
