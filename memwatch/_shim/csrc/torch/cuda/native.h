// What all of the CUDA files share: the allocator behind the shim, and a few small terms.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <memory>
#include <utility>
#include <vector>

// For the last parameter or argument of a method that gained it in torch 2.11.
#if MEMWATCH_TORCH >= 211
#define MEMWATCH_SINCE_2_11(...) , __VA_ARGS__
#else
#define MEMWATCH_SINCE_2_11(...)
#endif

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
constexpr MempoolId_t kNoPool{0, 0};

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
