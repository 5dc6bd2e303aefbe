#include "backends/cuda/allocator/counting/counter.h"

#include "backends/cuda/allocator/graph_pools/pools.h"
#include "backends/cuda/torch/gauges.h"

namespace memwatch::cuda::counter {
namespace {

[[gnu::noinline]] void report_with_care(int64_t bytes, Call& call) noexcept {
  if (call.subject != Subject::kUnlisted) {
    call.size = ledger_of(call.device).set_cached_allocated(bytes, call.subject, call.charge);
  } else if (const DeviceIndex home = devices.home; home >= 0) {
    ledger_of(home).set_cached_allocated(bytes, Subject::kUnlisted);
  }
}

void on_allocated_bytes(int64_t bytes) noexcept {
  auto& [call, freeing] = Call::this_thread();
  if (call == nullptr) {
    const DeviceIndex home = devices.home.load(std::memory_order_relaxed);
    if (likely(home >= 0)) ledger_of(home).report(bytes, {}, std::exchange(freeing, nullptr));
  } else if (likely(call->kind == Call::kAllocate && call->subject == Subject::kUnlisted)) {
    call->size = ledger_of(call->device).report(bytes, call->charge, nullptr);
  } else {
    report_with_care(bytes, *call);
  }
}

void on_reserved_bytes(int64_t bytes) noexcept {
  const Call* const call = Call::innermost();
  DeviceIndex device = call ? call->device : Call::kAnyDevice;
  if (device == Call::kAnyDevice && !devices.several_are_used) device = devices.home;
  pools::reserved_bytes_changed(device, bytes, call);
}

}  // namespace

void start() {
  gauges::listen(kAllocatedGauge, gauges::calling<on_allocated_bytes>(), [] {});
  gauges::listen(kReservedGauge, gauges::calling<on_reserved_bytes>(), [] {});
}

void devices_are_ready() {
  devices.count = c10::cuda::device_count();
  if (devices.count == 1) devices.home = 0;
}

[[gnu::noinline]] void note_device(DeviceIndex device) noexcept {
  DeviceIndex home = Call::kAnyDevice;
  if (devices.several_are_used || devices.home.compare_exchange_strong(home, device)) return;
  if (home == device) return;
  devices.several_are_used = true;
}

}  // namespace memwatch::cuda::counter
