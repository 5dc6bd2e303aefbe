// A ledger's figures as Python may see them.
#pragma once

#include "core/ledger.h"

#ifdef MEMWATCH_CUDA
#include "backends/cuda/install.h"
#endif

namespace memwatch::api {

// All figures are unknown once the job has put in an allocator of its own.
inline Figures if_trustworthy([[maybe_unused]] int device, const Figures& figures) noexcept {
#ifdef MEMWATCH_CUDA
  if (device != kCpu && cuda::is_displaced()) return {};
#endif
  return figures;
}

}  // namespace memwatch::api
