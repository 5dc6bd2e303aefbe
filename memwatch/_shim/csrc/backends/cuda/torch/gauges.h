// Listens to one of torch's c10::monitor gauges, whether or not torch has used it yet.
#pragma once

#include <c10/util/Gauge.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace memwatch::gauges {

using Listener = std::unique_ptr<c10::monitor::detail::GaugeBackendIf>;

// A class for each function, which saves an indirect call at each allocation and free.
template <void (*on_value)(int64_t) noexcept>
Listener calling() {
  struct Backend final : c10::monitor::detail::GaugeBackendIf {
    [[gnu::hot, gnu::flatten]] void record(int64_t value) noexcept override { on_value(value); }
  };
  return std::make_unique<Backend>();
}

// `wait_for_writers` must return only when every write to the gauge that was under way has ended.
// Throws if this torch's gauges cannot be joined.
void listen(std::string_view key, Listener listener, const std::function<void()>& wait_for_writers);

}  // namespace memwatch::gauges
