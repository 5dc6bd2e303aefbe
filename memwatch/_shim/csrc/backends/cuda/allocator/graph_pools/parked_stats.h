// Shows parked blocks in torch's figures as it shows its own delayed frees: no longer allocated,
// and still active.
#pragma once

#include "backends/cuda/torch/native.h"

namespace memwatch::cuda::parked_stats {

void take_from(caching::DeviceStats& stats, DeviceIndex device);
void take_from(std::vector<caching::SegmentInfo>& segments);

}  // namespace memwatch::cuda::parked_stats
