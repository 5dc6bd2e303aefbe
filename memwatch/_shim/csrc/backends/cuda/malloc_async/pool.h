// Keeps one device's ledger in step with the driver's pool, from which cudaMallocAsync serves.
//
// The pool's used bytes are the exact sum of the requests, so they are counted here with no call to
// the driver. Its reserved bytes can only be asked for, which costs 3% of a small step if every
// allocation asks. But they only rise until the pool is trimmed, and the pool keeps their high. So
// it is enough to ask for a reader, round a trim, and when the blocks outgrow the last answer.
#pragma once

#include <dlfcn.h>

#include <mutex>

#include "backends/cuda/torch/native.h"
#include "core/ledger.h"

namespace memwatch::cuda::malloc_async {

// The runtime's own forms of these would open a context on the asking thread's current device.
struct DriverCalls {
  int (*get_attribute)(cudaMemPool_t, cudaMemPoolAttr, uint64_t*) = nullptr;
  int (*exchange_capture_mode)(cudaStreamCaptureMode*) = nullptr;

  // Returns whether the driver has both.
  bool look_up() noexcept {
    void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver == nullptr) return false;
    get_attribute =
        reinterpret_cast<decltype(get_attribute)>(dlsym(driver, "cuMemPoolGetAttribute"));
    exchange_capture_mode = reinterpret_cast<decltype(exchange_capture_mode)>(
        dlsym(driver, "cuThreadExchangeStreamCaptureMode"));
    return get_attribute != nullptr && exchange_capture_mode != nullptr;
  }
};

class Pool {
 public:
  bool is_open() const noexcept { return handle_.load(std::memory_order_acquire) != nullptr; }

  // Call with that device current. `older_bytes` are in blocks that will never be reported.
  void open(DeviceIndex device, int64_t older_bytes) noexcept {
    const RelaxedCapture relaxed;
    cudaMemPool_t handle = nullptr;
    if (cudaDeviceGetDefaultMemPool(&handle, device) != cudaSuccess) {
      cudaGetLastError();  // or torch would take the error for its own
      return;
    }
    DriverCalls driver;
    if (!driver.look_up()) return;
    std::lock_guard guard(lock_);
    if (is_open()) return;
    driver_ = driver;
    ledger_ = &ledger_of(device);
    older_bytes_ = older_bytes;
    ledger_->begin_at({older_bytes, older_bytes}, older_bytes);
    handle_ = handle;
  }

  // Returns false, and changes nothing, if the driver must be asked before add().
  bool add_quickly(const void* address, int64_t bytes, Charge charge) noexcept {
    return likely(!has_older_blocks()) && ledger_->allocate_within_reserved(address, bytes, charge);
  }

  void add(const void* address, int64_t bytes, Charge charge) noexcept {
    std::lock_guard guard(lock_);
    ledger_->allocate_direct(address, bytes, charge, /*was_reserved=*/true);
  }

  // Returns whether the block was this pool's.
  bool remove(const void* address) noexcept {
    std::unique_lock lock(lock_, std::defer_lock);
    if (unlikely(has_older_blocks())) lock.lock();
    return ledger_->free_direct(address, /*stays_reserved=*/true);
  }

  // Not during a capture. `new_bytes` are those of a block that the pool has, and that is about to
  // be added.
  void read_the_driver(int64_t new_bytes = 0) noexcept {
    std::lock_guard guard(lock_);  // so that an older reading cannot overwrite a newer one
    // A high that has moved was reached since the last reading, though torch may have reset it.
    const int64_t high_bytes = attribute(cudaMemPoolAttrReservedMemHigh);
    const bool has_moved = high_bytes_ != kUnknown && high_bytes_ != high_bytes;
    if (has_moved && high_bytes > reserved_bytes_) set_reserved(high_bytes);
    high_bytes_ = high_bytes;
    set_reserved(attribute(cudaMemPoolAttrReservedMemCurrent));
    if (has_older_blocks()) read_older_bytes(new_bytes);
  }

 private:
  // They keep torch's deleter, so their frees show only in the driver's figure. The lock then keeps
  // the other blocks still while that figure is read.
  bool has_older_blocks() const noexcept { return older_bytes_.load(std::memory_order_acquire); }

  // A block that is being freed has left the ledger before it leaves the pool. So the older bytes
  // are never read too low, and can only fall.
  void read_older_bytes(int64_t new_bytes) noexcept {
    const int64_t listed_bytes = ledger_->read(kLifetimeWindow).allocated_bytes - older_bytes_;
    const int64_t bytes = attribute(cudaMemPoolAttrUsedMemCurrent) - new_bytes - listed_bytes;
    if (bytes < 0 || bytes >= older_bytes_) return;
    ledger_->set_cached_allocated(bytes, Subject::kUnlisted);
    older_bytes_ = bytes;
  }

  void set_reserved(int64_t bytes) noexcept {
    if (bytes != kUnknown && std::exchange(reserved_bytes_, bytes) != bytes) {
      ledger_->set_cached_reserved(bytes);
    }
  }

  // In the relaxed mode, for the sake of a capture that torch knows nothing of.
  int64_t attribute(cudaMemPoolAttr which) const noexcept {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    if (driver_.exchange_capture_mode(&mode) != 0) return kUnknown;
    uint64_t value = 0;
    const int status = driver_.get_attribute(handle_, which, &value);
    driver_.exchange_capture_mode(&mode);
    return status == 0 ? value : kUnknown;
  }

  SpinLock<LockRank::kDirectBlocks> lock_;
  std::atomic<cudaMemPool_t> handle_{nullptr};
  DriverCalls driver_;
  Ledger* ledger_ = nullptr;
  std::atomic<int64_t> older_bytes_{0};
  int64_t reserved_bytes_ = kUnknown, high_bytes_ = kUnknown;
};

}  // namespace memwatch::cuda::malloc_async
