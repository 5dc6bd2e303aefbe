// Device memory: cudaMalloc, copies, and the virtual-memory calls behind expandable segments.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "board.h"
#include "state.h"

namespace stand_in {
namespace {

struct Range {
  size_t size;
  int device;
  uint64_t number;
};
auto& ranges = *new std::map<const char*, Range>;
uint64_t last_number = 0;
size_t used[kDevices];
std::atomic<int> frees_are_held, frees_waiting;
thread_local int pool_questions;

const std::pair<const char* const, Range>* range_at(const void* address) {
  auto after = ranges.upper_bound(static_cast<const char*>(address));
  if (after == ranges.begin()) return nullptr;
  const auto& found = *--after;
  return address < found.first + found.second.size ? &found : nullptr;
}

void* map_pages(void* where, size_t size, int protection, int placing = MAP_FIXED) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (where ? placing : 0);
  void* const pages = mmap(where, size, protection, flags, -1, 0);
  madvise(pages, size, MADV_HUGEPAGE);  // or a copy spends most of its time in page faults
  return pages;
}

size_t free_bytes(int device) {
  const size_t taken = board::folder() ? board::total_on(device) : used[device];
  return capacity_bytes() - std::min(taken, capacity_bytes());
}

void change_used(int device, ptrdiff_t change) {
  used[device] += change;
  if (board::folder() == nullptr) return;
  static board::Holdings holdings{};
  holdings[device] = used[device] + board::kContextBytes;
  const std::string path = std::string(board::folder()) + "/" + std::to_string(getpid());
  const int file = open(path.c_str(), O_WRONLY | O_CREAT, 0644);
  if (write(file, &holdings, sizeof holdings) < 0) std::abort();
  close(file);
}

struct Pool {
  static constexpr size_t kStep = size_t{32} << 20;

  size_t used = 0, reserved = 0, highest_used = 0, highest_reserved = 0;
  std::map<void*, size_t> blocks;

  bool reserve(int device, size_t bytes) {
    const size_t wanted = (bytes + kStep - 1) / kStep * kStep;
    if (wanted > reserved + free_bytes(device)) return false;
    if (wanted != reserved) change_used(device, wanted - reserved);
    reserved = wanted;
    highest_reserved = std::max(highest_reserved, reserved);
    return true;
  }
};
Pool* const pools = new Pool[kDevices];

struct Physical {
  size_t size;
  int device;
};

}  // namespace

void add_range(void* start, size_t size, int device) {
  ranges[static_cast<char*>(start)] = {size, device, ++last_number};
}

bool remove_range(void* start) { return ranges.erase(static_cast<char*>(start)) == 1; }

uint64_t range_number(const void* address) {
  const auto* range = range_at(address);
  return range ? range->second.number : 0;
}

size_t& used_bytes(int device) { return used[device]; }

void take_device_memory(const char* variable) {
  const Call call;
  if (const char* mib = std::getenv(variable)) change_used(current_device, std::atol(mib) << 20);
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

size_t stand_in_used_bytes(int device) {
  const Call call;
  return used[device];
}

cudaError_t cudaMalloc(void** block, size_t size) {
  const Call call;
  if (spoils_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  *block = nullptr;
  if (size == 0) return cudaSuccess;
  if (size > free_bytes(current_device)) return fail(cudaErrorMemoryAllocation);
  *block = map_pages(nullptr, size, PROT_READ | PROT_WRITE);
  add_range(*block, size, current_device);
  change_used(current_device, size);
  return cudaSuccess;
}

// While frees are held, the GPU seems to have work queued that never ends.
int stand_in_hold_frees(int value) { return frees_are_held = value; }
int stand_in_frees_waiting() { return frees_waiting; }
int stand_in_pool_questions() { return pool_questions; }

cudaError_t cudaFree(void* block) {
  for (++frees_waiting; frees_are_held;) usleep(1000);
  --frees_waiting;
  const Call call;
  if (spoils_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  if (block == nullptr) return cudaSuccess;
  const auto* range = range_at(block);
  if (range == nullptr || range->first != block) return fail(cudaErrorInvalidValue);
  change_used(range->second.device, -range->second.size);
  munmap(block, range->second.size);
  remove_range(block);
  return cudaSuccess;
}

// As in the driver, a pool counts exact sizes, reserves in steps, and has no captured block.
cudaError_t cudaMallocAsync(void** block, size_t size, cudaStream_t stream) {
  const Call call;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &status);
  Pool& pool = pools[current_device];
  const size_t counted = status == cudaStreamCaptureStatusNone ? size : 0;
  if (!pool.reserve(current_device, std::max(pool.reserved, pool.used + counted))) {
    return fail(cudaErrorMemoryAllocation);
  }
  *block = map_pages(nullptr, size, PROT_READ | PROT_WRITE);
  add_range(*block, size, current_device);
  pool.blocks[*block] = counted;
  pool.used += counted;
  pool.highest_used = std::max(pool.highest_used, pool.used);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* block, cudaStream_t) {
  const Call call;
  const auto* range = range_at(block);
  if (range == nullptr || range->first != block) return fail(cudaErrorInvalidValue);
  Pool& pool = pools[range->second.device];
  const size_t counted = pool.blocks.extract(block).mapped();
  pool.used -= counted;
  if (counted == 0) return cudaSuccess;  // its graph may be replayed
  munmap(block, range->second.size);
  remove_range(block);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  *pool = reinterpret_cast<cudaMemPool_t>(&pools[device]);
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t handle, size_t) {
  const Call call;
  Pool& pool = *reinterpret_cast<Pool*>(handle);
  pool.reserve(&pool - pools, pool.used);
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr which, void*) {
  const Call call;
  Pool& pool = *reinterpret_cast<Pool*>(handle);
  if (which == cudaMemPoolAttrUsedMemHigh) pool.highest_used = pool.used;
  if (which == cudaMemPoolAttrReservedMemHigh) pool.highest_reserved = pool.reserved;
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, cudaMemPoolAttr which, void* value) {
  const Call call;
  if (spoils_a_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  ++pool_questions;
  const Pool& pool = *reinterpret_cast<Pool*>(handle);
  const std::map<cudaMemPoolAttr, size_t> values{
      {cudaMemPoolAttrUsedMemCurrent, pool.used},
      {cudaMemPoolAttrUsedMemHigh, pool.highest_used},
      {cudaMemPoolAttrReservedMemCurrent, pool.reserved},
      {cudaMemPoolAttrReservedMemHigh, pool.highest_reserved}};
  *static_cast<uint64_t*>(value) = values.at(which);
  return cudaSuccess;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute which, void* value) {
  return CUresult(cudaMemPoolGetAttribute(handle, cudaMemPoolAttr(which), value));
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return CUresult(
      cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode*>(mode)));
}

cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) {
  return cudaSuccess;
}

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Call call;
  change_used(current_device, 0);  // it makes a context
  *total = capacity_bytes();
  *free = free_bytes(current_device);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const Call call;
  *attributes = {};
  if (const auto* range = range_at(address)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = range->second.device;
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t size, unsigned) {
  *block = std::malloc(size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* block) {
  std::free(block);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return enqueue(stream, {to, from}, [=] { std::memmove(to, from, size); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  return enqueue(stream, {to}, [=] { std::memset(to, byte, size); });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* block) {
  const Call call;
  if (range_at(block) == nullptr) return fail(cudaErrorInvalidValue);
  *handle = {};
  std::memcpy(handle, &block, sizeof block);
  return cudaSuccess;
}

// A handle opens in the process that made it, and nowhere else.
cudaError_t cudaIpcOpenMemHandle(void** block, cudaIpcMemHandle_t handle, unsigned) {
  std::memcpy(block, &handle, sizeof *block);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void*) { return cudaSuccess; }

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr wish,
                             unsigned long long) {
  void* const pages = map_pages(reinterpret_cast<void*>(wish), size, PROT_NONE, /*placing=*/0);
  *start = reinterpret_cast<CUdeviceptr>(pages);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  munmap(reinterpret_cast<void*>(start), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  const Call call;
  const int device = properties->location.id;
  if (size > free_bytes(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  change_used(device, size);
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Physical{size, device});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Call call;
  const auto* physical = reinterpret_cast<Physical*>(handle);
  change_used(physical->device, -physical->size);
  delete physical;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const Call call;
  void* pages = map_pages(reinterpret_cast<void*>(start), size, PROT_READ | PROT_WRITE);
  add_range(pages, size, reinterpret_cast<Physical*>(handle)->device);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  const Call call;
  char* const first =
      static_cast<char*>(map_pages(reinterpret_cast<void*>(start), size, PROT_NONE));
  ranges.erase(ranges.lower_bound(first), ranges.lower_bound(first + size));
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

}  // extern "C"
