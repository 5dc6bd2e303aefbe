// torch's own caching allocator, called native here, and a few terms that the CUDA files share.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <memory>
#include <utility>
#include <vector>

#include "core/blocks.h"
#include "torch/versions.h"

namespace memwatch::cuda {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
#if MEMWATCH_TORCH >= 211
using c10::CachingDeviceAllocator::TraceEntry;
using PoolAllocator = std::shared_ptr<caching::CUDAAllocator>;
#else
using caching::TraceEntry;
using PoolAllocator = caching::CUDAAllocator*;
#endif

// Set once, before the shim goes in.
inline caching::CUDAAllocator* native = nullptr;

// One pool id can be in use on several devices.
using PoolKey = std::pair<DeviceIndex, MempoolId_t>;
static_assert(std::is_same_v<MempoolId_t, PoolId>);

constexpr std::string_view kAllocatedGauge = "pytorch.CUDACachingAllocator.allocated_bytes";
constexpr std::string_view kReservedGauge = "pytorch.CUDACachingAllocator.reserved_bytes";

// torch keeps separate figures for large and small blocks.
inline bool is_large(size_t size) { return size > (1 << 20); }
inline auto stat_type_of(size_t size) {
  using c10::CachingAllocator::StatType;
  return is_large(size) ? StatType::LARGE_POOL : StatType::SMALL_POOL;
}

// What an expandable segment of large blocks is mapped in.
inline size_t large_page_bytes() {
#if MEMWATCH_TORCH >= 211
  return c10::CachingAllocator::AcceleratorAllocatorConfig::large_segment_size();
#else
  return size_t{20} << 20;
#endif
}

// As the allocator has read its settings, whatever the variables say now.
inline bool has_expandable_segments() {
  return caching::CUDAAllocatorConfig::expandable_segments();
}

inline std::vector<caching::SegmentInfo> native_segments() {
  return native->snapshot(kNoPool MEMWATCH_SINCE_2_11(/*include_traces=*/false)).segments;
}

// Lets this thread call cudaMalloc and the like without spoiling a capture.
class RelaxedCapture {
 public:
  RelaxedCapture() noexcept { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// One that is not from torch's own pool, and that the job may destroy. Its id is its address.
inline bool is_external(c10::cuda::CUDAStream stream) {
  return stream.id() != 0 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

// Also true once the capture is spoiled, until it is ended. The default stream never captures, and
// asking about it could open a context.
inline bool is_capturing(cudaStream_t stream) noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream != nullptr && cudaStreamIsCapturing(stream, &status) != cudaSuccess) {
    cudaGetLastError();
  }
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace memwatch::cuda
