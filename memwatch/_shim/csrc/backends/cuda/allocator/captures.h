// Knows which allocations torch is routing to a pool, and whether a graph is being captured.
//
// Routing lasts from beginAllocateToPool to endAllocateToPool. It does not imply a capture: MemPool
// and Inductor's warm-up use it too.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "backends/cuda/torch/native.h"
#include "base/rare_flag.h"

namespace memwatch::cuda::captures {

using Filter = std::function<bool(cudaStream_t)>;

// Whether there is a routing or a capture. It lets the usual allocation go without a lock.
inline RareFlag any_is_open;

// Returns whether this routing announces a capture. If so, every NoCaptureGuard has ended by then.
bool begin_routing(const PoolKey& pool, const Filter& filter);
// Undoes that, where the native allocator has refused the routing.
void cancel_routing(const PoolKey& pool, bool announced_capture);
// Returns false if the routing was ended already, as that of a failed capture.
bool end_routing(const PoolKey& pool);

bool is_routed(DeviceIndex device, cudaStream_t stream);
bool has_routing(DeviceIndex device);
// Asks CUDA whether this thread's current stream is being captured. It is not while all is quiet.
bool is_capturing_here() noexcept;

// The pool of the capture that began on `stream`, if that is still under way.
std::optional<PoolKey> capture_begun_on(cudaStream_t stream);

struct Finished {
  PoolKey pool;
  cudaStream_t stream;
  // Some versions of torch never end the routing of a failed capture. The caller must.
  bool left_routing;
};
std::vector<Finished> take_finished();

// Keeps captures away while its holder makes a call that would spoil one, such as cudaFree. It is
// refused during a capture on any device, and a capture that is about to begin waits for it.
class NoCaptureGuard {
 public:
  NoCaptureGuard();
  NoCaptureGuard(const NoCaptureGuard&) = delete;
  ~NoCaptureGuard();
  explicit operator bool() const { return granted_; }

 private:
  bool granted_;
};

}  // namespace memwatch::cuda::captures
