// A CUDAPluggableAllocator that passes every call on to torch's own caching allocator.
//
// memwatch/_shim/interface.py reads the overrides below, and compares them with the installed
// torch's headers. It defines MEMWATCH_HAS_name for each method that this torch declares.
#pragma once

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda {

using Pluggable = torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator;

// copy_data is the one method left out. It is final in the base, and makes the same copy there as
// in the caching allocator.
class Forwarder : public Pluggable {
 public:
  explicit Forwarder(caching::CUDAAllocator& upstream) : Pluggable({}, {}), native_(upstream) {}

  // Blocks
  c10::DataPtr allocate(size_t size) override { return native_.allocate(size); }
  void* raw_alloc(size_t size) override { return native_.raw_alloc(size); }
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return native_.raw_alloc_with_stream(size, stream);
  }
#ifdef MEMWATCH_HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    return native_.allocateWithAddress(size, address);
  }
#endif
  void raw_delete(void* block) override { native_.raw_delete(block); }
  c10::DeleterFnPtr raw_deleter() const override { return native_.raw_deleter(); }
  bool is_simple_data_ptr(const c10::DataPtr& block) const override {
    return native_.is_simple_data_ptr(block);
  }
  void* getBaseAllocation(void* block, size_t* size) override {
    return native_.getBaseAllocation(block, size);
  }
#ifdef MEMWATCH_HAS_allocation_stream_info
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(
      const void* block) const override {
    return native_.allocation_stream_info(block);
  }
#endif
  void recordStream(const c10::DataPtr& block, c10::cuda::CUDAStream stream) override {
    native_.recordStream(block, stream);
  }
  void recordStream(const c10::DataPtr& block, c10::Stream stream) override {
    recordStream(block, c10::cuda::CUDAStream(stream));
  }

  // The allocator as a whole. torch compares name() with the configured backend.
  std::string name() override { return native_.name(); }
  void init(int device_count) override { native_.init(device_count); }
  bool initialized() override { return native_.initialized(); }
  void enable(bool value) override { native_.enable(value); }
  bool isEnabled() const override { return native_.isEnabled(); }
  void emptyCache(MempoolId_t pool) override { native_.emptyCache(pool); }
  double getMemoryFraction(DeviceIndex device) override {
    return native_.getMemoryFraction(device);
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native_.setMemoryFraction(fraction, device);
  }

  // Statistics
  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    return native_.getDeviceStats(device);
  }
  void resetAccumulatedStats(DeviceIndex device) override { native_.resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { native_.resetPeakStats(device); }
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
  caching::SnapshotInfo snapshot(
      MempoolId_t pool MEMWATCH_SINCE_2_11(bool include_traces)) override {
    return native_.snapshot(pool MEMWATCH_SINCE_2_11(include_traces));
  }

  // Pools and graphs
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    native_.beginAllocateToPool(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    native_.endAllocateToPool(device, pool);
  }
#ifdef MEMWATCH_HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex device) override { native_.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native_.markCaptureEnd(device); }
#endif
#ifdef MEMWATCH_HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex device) override { return native_.isCaptureContext(device); }
#endif
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, PoolAllocator allocator) override {
    native_.createOrIncrefPool(device, pool, std::move(allocator));
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    native_.releasePool(device, pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return native_.getPoolUseCount(device, pool);
  }
  void setUseOnOOM(DeviceIndex device,
                   MempoolId_t pool MEMWATCH_SINCE_2_11(bool use_on_oom)) override {
    native_.setUseOnOOM(device, pool MEMWATCH_SINCE_2_11(use_on_oom));
  }
#ifdef MEMWATCH_HAS_setNoSplit
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    native_.setNoSplit(device, pool);
  }
#endif
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return native_.checkPoolLiveAllocations(device, pool, expected);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override {
    return native_.getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    return native_.setCheckpointPoolState(device, std::move(state));
  }
#ifdef MEMWATCH_HAS_restoreExpandableSegment
  using HandleType = caching::Expandable_Segments_Handle_Type;
  using Ranges = std::vector<std::pair<size_t, size_t>>;
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t pool,
                                bool is_small, size_t address, size_t size, size_t page,
                                HandleType type, const Ranges& mapped) override {
    native_.restoreExpandableSegment(device, stream, pool, is_small, address, size, page, type,
                                     mapped);
  }
#endif

  // Other devices and processes
  caching::ShareableHandle shareIpcHandle(void* block) override {
    return native_.shareIpcHandle(block);
  }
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
#ifdef MEMWATCH_HAS_annotateMemory
  void annotateMemory(const void* block, const std::string& metadata) override {
    native_.annotateMemory(block, metadata);
  }
#endif
#ifdef MEMWATCH_HAS_getContextForPointer
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* block) override {
    return native_.getContextForPointer(block);
  }
#endif
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(std::move(observer));
  }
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
