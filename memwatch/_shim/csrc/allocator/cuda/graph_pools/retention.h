// Keeps a freed block of a graph pool mapped for as long as something may still use it.
//
// torch releases all of a dead pool's free segments or none. So that the others can go without it,
// such a block is *parked*: the job has freed it, and the native allocator has not been told. It is
// handed over as soon as stock torch could reuse or release it. From then on, its claim keeps all
// that is left of its pool.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "allocator/cuda/graph_pools/graphs.h"
#include "torch/cuda/native.h"

namespace memwatch::cuda::retention {

// A claim on a block besides those of graphs. It stands until it expires.
using Launch = std::weak_ptr<const void>;

// Not the kernel's id, which a later thread can have too.
using ThreadSerial = uint64_t;
ThreadSerial this_thread() noexcept;

struct Origin {
  PoolKey pool;
  ThreadSerial thread;
  graphs::Tick born;
};

// From the native allocator's trace, for a block of any pool.
void allocated(const PoolKey& pool, void* block, size_t requested_bytes);
void freed(void* block);
// From its gauge, which reports each block's true size straight after the trace.
void allocated_bytes_changed(int64_t change);
// Whether the free that the native allocator is reporting was counted when its block was parked.
bool is_unparking() noexcept;

std::optional<Origin> origin_of(void* block);
// It would be too late to record an event on a stream that the job may destroy at any time.
void never_park(void* block);

// Only a pool that the shim will release has claims.
void track(const PoolKey& pool);
void forget(const PoolKey& pool);
// Forgets it, and hands over what is parked.
void leave_to_torch(const PoolKey& pool);

// Call before the native allocator is told of a free. Returns true if it must not be told.
bool park(void* block);
// The same for a cuBLAS workspace, whose graphs are known and have gone.
bool park_workspace(void* block, Launch launch);
void unpark(const PoolKey& pool);

void routing_begins(const PoolKey& pool);
void routing_has_ended(const PoolKey& pool);

// Surrounds an attempt to release a dead pool, and says whether that is safe.
class Sweep {
 public:
  explicit Sweep(const PoolKey& pool);
  Sweep(const Sweep&) = delete;
  ~Sweep();
  explicit operator bool() const { return is_safe_; }

 private:
  const PoolKey pool_;
  bool is_safe_ = true;
};

// The pools that had a claim on them when they were last looked at.
std::vector<PoolKey> claimed_pools();

struct ParkedBlock {
  void* address;
  size_t size;
  size_t requested_bytes;
};
// Nothing if no block has ever been parked.
std::optional<std::vector<ParkedBlock>> parked_on(DeviceIndex device);

}  // namespace memwatch::cuda::retention
