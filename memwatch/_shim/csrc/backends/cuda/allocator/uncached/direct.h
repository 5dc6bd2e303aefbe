// Blocks that come straight from the driver, at their exact size, when caching is off.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/torch/native.h"
#include "core/charge.h"

namespace memwatch::cuda::direct {

// On the current device. Throws torch's OutOfMemoryError, after calling the observers.
void* allocate(size_t size, DeviceIndex device, cudaStream_t stream, Charge charge);

// Returns false if the block is not one of these. During a capture, the driver gets it later.
bool free(void* block) noexcept;

bool has_live_blocks() noexcept;
bool has_deferred_frees() noexcept;
void finish_deferred_frees() noexcept;

std::optional<size_t> size_of(const void* block);

// Returns false if the block is not one of these.
bool record_stream(const void* block, c10::cuda::CUDAStream stream);

void append_segments(std::vector<caching::SegmentInfo>& segments);

}  // namespace memwatch::cuda::direct
