// A job may use a pool's handle again after its last graph, and torch asserts if the dead pool
// still has memory. Where that is the shim's doing, the handle is pointed at a new pool.
#pragma once

#include <map>

#include "backends/cuda/torch/native.h"
#include "base/locks.h"

namespace memwatch::cuda {

class Handles {
 public:
  void point_at_a_new_pool(const PoolKey& handle) {
    std::lock_guard guard(mutex_);
    moved_[handle] = {0, ++last_spare_id_};
  }

  PoolKey pool_of(DeviceIndex device, MempoolId_t handle) {
    std::lock_guard guard(mutex_);
    const auto found = moved_.find({device, handle});
    return {device, found == moved_.end() ? handle : found->second};
  }

  // For the calls that name no device.
  MempoolId_t pool_of(MempoolId_t handle) {
    std::lock_guard guard(mutex_);
    for (const auto& [moved, pool] : moved_) {
      if (moved.second == handle) return pool;
    }
    return handle;
  }

  MempoolId_t handle_of(MempoolId_t pool) {
    std::lock_guard guard(mutex_);
    for (const auto& [moved, moved_to] : moved_) {
      if (moved_to == pool) return moved.second;
    }
    return pool;
  }

 private:
  Mutex<LockRank::kLeaf> mutex_;
  std::map<PoolKey, MempoolId_t> moved_;
  c10::CaptureId_t last_spare_id_ = c10::CaptureId_t{1} << 62;
};

}  // namespace memwatch::cuda
