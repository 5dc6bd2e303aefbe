// Passes on to torch's own caching allocator each call that the Shim class does not step into.
//
// memwatch/_shim/interface.py reads the overrides of both classes, and compares them with the
// installed torch's headers. It defines MEMWATCH_HAS_name for each method that this torch declares.
#pragma once

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda {

using Pluggable = torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator;

// Neither class has copy_data. It is final in the base, and makes the same copy there as
// in the caching allocator.
class Forwarder : public Pluggable {
 public:
  explicit Forwarder(caching::CUDAAllocator& upstream) : Pluggable({}, {}), native_(upstream) {}

  // Blocks
  bool is_simple_data_ptr(const c10::DataPtr& block) const override {
    return native_.is_simple_data_ptr(block);
  }

  // The allocator as a whole. torch compares name() with the configured backend.
  std::string name() override { return native_.name(); }
  bool initialized() override { return native_.initialized(); }

  // Statistics
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    native_.cacheInfo(device, largest);
  }
#ifdef MEMWATCH_HAS_getMemoryInfo
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return native_.getMemoryInfo(device);
  }
#endif
#ifdef MEMWATCH_HAS_getExpandableSegmentSizes
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }
#endif

  // Pools and graphs
#ifdef MEMWATCH_HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex device) override { native_.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native_.markCaptureEnd(device); }
#endif
#ifdef MEMWATCH_HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex device) override { return native_.isCaptureContext(device); }
#endif
  void setUseOnOOM(DeviceIndex device,
                   MempoolId_t pool MEMWATCH_SINCE_2_11(bool use_on_oom)) override {
    native_.setUseOnOOM(device, pool MEMWATCH_SINCE_2_11(use_on_oom));
  }
#ifdef MEMWATCH_HAS_setNoSplit
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    native_.setNoSplit(device, pool);
  }
#endif

  // Other devices and processes
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
  }
  void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
    native_.enablePeerAccess(device, peer);
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool p2p_enabled) override {
    return native_.memcpyAsync(to, to_device, from, from_device, size, stream, p2p_enabled);
  }

  // History and observers
  bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
  void recordHistory(bool enabled, caching::CreateContextFn recorder, size_t max_entries,
                     caching::RecordContext when,
                     bool clear
                         MEMWATCH_SINCE_2_11(const std::vector<std::string>& skipped)) override {
    native_.recordHistory(enabled, recorder, max_entries, when, clear MEMWATCH_SINCE_2_11(skipped));
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& items) override {
    native_.recordAnnotation(items);
  }
  void pushCompileContext(std::string& context) override { native_.pushCompileContext(context); }
  void popCompileContext() override { native_.popCompileContext(); }
#ifdef MEMWATCH_HAS_setUserMetadata
  void setUserMetadata(const std::string& metadata) override { native_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
#endif
#ifdef MEMWATCH_HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return native_.supportsUserMetadata(); }
#endif
#ifdef MEMWATCH_HAS_getContextForPointer
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* block) override {
    return native_.getContextForPointer(block);
  }
#endif
#ifdef MEMWATCH_HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }
#endif
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

 protected:
  caching::CUDAAllocator& native_;
};

}  // namespace memwatch::cuda
