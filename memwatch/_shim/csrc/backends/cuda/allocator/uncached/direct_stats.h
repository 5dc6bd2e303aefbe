// Counts direct blocks, in the ledger and in the statistics that torch.cuda.memory_stats() shows.
#pragma once

#include "backends/cuda/torch/native.h"
#include "core/charge.h"

namespace memwatch::cuda::direct_stats {

// A block is allocated, then freed by the job, then given back to the driver.
void allocated(DeviceIndex device, size_t size, const void* block, Charge charge);
void freed(DeviceIndex device, size_t size, const void* block);
void given_back(DeviceIndex device, size_t size);
void retried(DeviceIndex device);
void ran_out(DeviceIndex device);

int64_t reserved_bytes(DeviceIndex device);

void add_to(caching::DeviceStats& native_stats, DeviceIndex device);
void reset_peaks(DeviceIndex device);
void reset_accumulated(DeviceIndex device);

}  // namespace memwatch::cuda::direct_stats
