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

#include "backends/cuda/allocator/graph_pools/graphs.h"
#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::retention {

// A claim on a block besides those of graphs. It stands until it expires.
using Launch = std::weak_ptr<const void>;

// Only a pool that the shim will release has claims.
void track(const PoolKey& pool);
void forget(const PoolKey& pool);
// Forgets it, and hands over what is parked.
void leave_to_torch(const PoolKey& pool);

// Call before the native allocator is told of a free. Returns true if it must not be told. A cuBLAS
// workspace, whose graphs are known and have gone, comes with a `launch`.
bool park(const PoolKey& pool, void* address, const Block& block, std::optional<Launch> launch);
// For a free that the native allocator has heard of already.
void claim(const PoolKey& pool, const Block& block);
size_t parked_in(const PoolKey& pool);
void unpark(const PoolKey& pool);

void routing_begins(const PoolKey& pool);
void routing_has_ended(const PoolKey& pool);

// Surrounds an attempt to release a dead pool, and says whether that is safe.
struct Sweep {
  explicit Sweep(const PoolKey& key);
  Sweep(const Sweep&) = delete;
  ~Sweep();

  const PoolKey pool;
  bool is_safe = true;
};

// The pools that had a claim on them when they were last looked at.
std::vector<PoolKey> claimed_pools();

struct ParkedBlock {
  void* address;
  int64_t size;
  int64_t requested_bytes;
};
// Nothing if no block has ever been parked.
std::optional<std::vector<ParkedBlock>> parked_on(DeviceIndex device);

}  // namespace memwatch::cuda::retention
