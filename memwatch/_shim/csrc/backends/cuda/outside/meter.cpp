#include "backends/cuda/outside/meter.h"

#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "allocator/profiling/charging.h"
#include "backends/cuda/outside/driver.h"
#include "base/fork.h"
#include "base/python.h"
#include "base/worker.h"
#include "core/ledger.h"

namespace memwatch::cuda::outside {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kContext = "CUDA context";
// The job's threads stop asking NVML once they have waited so long, and 1% of the time since.
constexpr std::chrono::seconds kFirstAllowance(1);

struct Gpu {
  std::string uuid;
  bool has_tried_context = false, has_context = false;
  std::vector<OutsidePart> parts{};
  // The last reading, and the device's free bytes plus torch's reserved ones at the time.
  int64_t outside_bytes = kUnknown, not_outside_bytes = kUnknown;

  int64_t named_bytes() const noexcept {
    int64_t sum = 0;
    for (const OutsidePart& part : parts) sum += part.size_bytes;
    return sum;
  }
};

struct Meter {
  Mutex<LockRank::kLeaf> mutex;  // guards the GPUs' fields
  std::vector<Gpu> gpus;
  Driver driver;
  Worker worker;
  const Clock::time_point started = Clock::now();
  std::atomic<Clock::rep> waited{0};
};
std::atomic<Meter*> meter{nullptr};
// A child has no worker, and cannot use CUDA.
const ForkHandler fork_handler([] { meter = nullptr; });

int64_t reserved_on(int device) noexcept {
  return current_ledger_of(device).read(kLifetimeWindow).reserved_bytes;
}

// Nothing if the driver does not say, or if another thread's allocation has come in between.
std::optional<int64_t> ask_the_driver(Meter& own, int device) {
  if (own.worker.is_stuck()) return std::nullopt;
  const int64_t reserved = reserved_on(device);
  const auto charged = std::make_shared<std::optional<int64_t>>();
  const auto ask = [&own, device, charged] {
    *charged = own.driver.charged_bytes(own.gpus[device].uuid);
  };
  if (!own.worker.run(ask) || !*charged || reserved_on(device) != reserved) return std::nullopt;
  // Memory that a server has put to sleep counts as reserved, and is not on the GPU.
  return **charged >= reserved ? std::optional(**charged - reserved) : std::nullopt;
}

// The device's free bytes are quick to read. While they have not moved, NVML has no news.
std::optional<int64_t> outside_bytes_now(Meter& own, int device) {
  const auto began = Clock::now();
  if (Clock::duration(own.waited) > kFirstAllowance + (began - own.started) / 100) return {};
  if (cudaPeekAtLastError() != cudaSuccess) return std::nullopt;  // the job has yet to hear of it
  size_t free_bytes = 0, capacity = 0;
  if (cudaMemGetInfo(&free_bytes, &capacity) != cudaSuccess) {
    cudaGetLastError();  // or torch would take the error for its own
    return std::nullopt;
  }
  const auto asked = Clock::now();  // the first call has waited for the context
  const int64_t not_outside_bytes = free_bytes + reserved_on(device);
  Gpu& gpu = own.gpus[device];
  {
    std::lock_guard guard(own.mutex);
    if (gpu.not_outside_bytes == not_outside_bytes) return gpu.outside_bytes;
  }
  const auto outside_bytes = ask_the_driver(own, device);
  own.waited += (Clock::now() - asked).count();
  if (!outside_bytes) return std::nullopt;
  std::lock_guard guard(own.mutex);
  gpu.not_outside_bytes = not_outside_bytes;
  return gpu.outside_bytes = *outside_bytes;
}

// Bytes that are given back come off the name's latest lines.
void add(Gpu& gpu, const std::string& name, SiteId site, int64_t bytes) {
  for (auto part = gpu.parts.rbegin(); part != gpu.parts.rend() && bytes != 0; ++part) {
    if (part->name != name || (bytes > 0 && part->site != site)) continue;
    const int64_t change = std::max(bytes, -part->size_bytes);
    part->size_bytes += change;
    bytes -= change;
  }
  if (bytes > 0) gpu.parts.push_back({name, site, bytes});
}

void name_context(Gpu& gpu, SiteId site, std::optional<int64_t> outside_bytes) {
  if (!outside_bytes || std::exchange(gpu.has_context, true)) return;
  add(gpu, kContext, site, *outside_bytes - gpu.named_bytes());
}

// -1 if the meter is off, or does not know the device.
int current_device(const Meter* own) noexcept {
  c10::DeviceIndex device = -1;
  if (own == nullptr || is_finalizing() || c10::cuda::GetDevice(&device) != cudaSuccess) return -1;
  return static_cast<size_t>(device) < own->gpus.size() ? device : -1;
}

}  // namespace

void start(std::vector<std::string> uuids) try {
  auto* const own = new Meter;
  for (std::string& uuid : uuids) own->gpus.push_back({std::move(uuid)});
  own->worker.post([own] { own->driver.open(); });
  meter = own;
} catch (const std::system_error&) {
  // With no thread to be had, nothing outside torch gets a name.
}

void measure_context() noexcept try {
  Meter* const own = meter;
  const int device = current_device(own);
  if (device < 0) return;
  {
    std::lock_guard guard(own->mutex);
    if (std::exchange(own->gpus[device].has_tried_context, true)) return;
  }
  const auto outside_bytes = outside_bytes_now(*own, device);
  const SiteId site = charging::site_of_this_thread();
  std::lock_guard guard(own->mutex);
  name_context(own->gpus[device], site, outside_bytes);
} catch (const std::exception&) {
}

// What is given back may be destroyed on any thread, whose current device may have no context.
Measurement::Measurement(const char* name, Change change) noexcept : name_(name), change_(change) {
  Meter* const own = meter;
  const int device = current_device(own);
  if (device < 0 || (change == kGivesBack && !ledger_of(device).is_used())) return;
  try {
    measure_context();
    const auto outside_bytes = outside_bytes_now(*own, device);
    if (!outside_bytes) return;
    std::lock_guard guard(own->mutex);
    unnamed_before_ = *outside_bytes - own->gpus[device].named_bytes();
    device_ = device;
  } catch (const std::exception&) {
  }
}

// It goes by the unnamed bytes, so that calls which overlap on two threads count nothing twice.
Measurement::~Measurement() {
  Meter* const own = meter;
  if (device_ < 0 || current_device(own) != device_) return;
  try {
    const auto outside_bytes = outside_bytes_now(*own, device_);
    if (!outside_bytes) return;
    Gpu& gpu = own->gpus[device_];
    const auto change = [&] { return *outside_bytes - gpu.named_bytes() - unnamed_before_; };
    std::unique_lock lock(own->mutex);
    SiteId site = kNoSite;
    if (change() > 0) {
      lock.unlock();
      site = charging::site_of_this_thread();
      lock.lock();
    }
    if ((change() > 0) == (change_ == kTakes)) add(gpu, name_, site, change());
  } catch (const std::exception&) {
  }
}

Outside read(int device) {
  Meter* const own = meter;
  if (own == nullptr || static_cast<size_t>(device) >= own->gpus.size()) return {};
  const auto outside_bytes = ask_the_driver(*own, device);
  std::lock_guard guard(own->mutex);
  Gpu& gpu = own->gpus[device];
  name_context(gpu, kNoSite, outside_bytes);  // as with profiles off, or after a late start
  return {outside_bytes, gpu.parts};
}

}  // namespace memwatch::cuda::outside
