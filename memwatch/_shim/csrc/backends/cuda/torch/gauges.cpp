#include "backends/cuda/torch/gauges.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace memwatch::gauges {
namespace {

using c10::monitor::GaugeHandle;
using c10::monitor::detail::GaugeBackendFactoryIf;
using c10::monitor::detail::GaugeBackendIf;

// Has a backend for one key, until torch asks for it.
class Factory final : public GaugeBackendFactoryIf {
 public:
  Factory(std::string_view key, Listener backend) : listener(std::move(backend)), key_(key) {}

  std::unique_ptr<GaugeBackendIf> create(std::string_view key) noexcept override {
    return key == key_ ? std::move(listener) : nullptr;
  }

  Listener listener;

 private:
  const std::string key_;
};

// torch asks its factories for backends once, when a gauge is first named. Gives the listener
// back if that moment has passed.
Listener offer_backend(std::string_view key, Listener listener) {
  auto factory = std::make_unique<Factory>(key, std::move(listener));
  Factory& registered = *factory;
  c10::monitor::detail::registerGaugeBackend(std::move(factory));
  GaugeHandle{key};
  return std::move(registered.listener);
}

// What a GaugeHandle points to: a c10::SmallVector of backends. This is private to torch.
struct BackendList {
  GaugeBackendIf** items;
  uint32_t size;
  uint32_t capacity;

  bool has_items_inline() const { return static_cast<const void*>(items) == this + 1; }
};

BackendList& backends_of(std::string_view key) {
  const GaugeHandle handle(key);
  BackendList* list;
  static_assert(sizeof handle == sizeof list);
  std::memcpy(&list, static_cast<const void*>(&handle), sizeof list);
  return *list;
}

void ignore(int64_t) noexcept {}

// Tries BackendList on a gauge of our own, whose content is known.
bool layout_is_as_expected() {
  static const bool answer = [] {
    constexpr std::string_view key = "memwatch.layout_probe";
    Listener probe = calling<ignore>();
    const GaugeBackendIf* const ours = probe.get();
    if (offer_backend(key, std::move(probe))) return false;
    const BackendList& list = backends_of(key);
    return list.has_items_inline() && 0 < list.size && list.size <= list.capacity &&
           list.items[list.size - 1] == ours;
  }();
  return answer;
}

}  // namespace

void listen(std::string_view key, Listener listener,
            const std::function<void()>& wait_for_writers) {
  listener = offer_backend(key, std::move(listener));
  if (!listener) return;

  // torch has no call that adds a backend to a gauge in use. The alternative, reading the
  // allocator's statistics at every allocation, gets slower with each pool that a job ever made.
  BackendList& list = backends_of(key);
  if (!layout_is_as_expected() || !list.has_items_inline() || list.size == list.capacity) {
    throw std::runtime_error(
        "This torch cannot be counted once CUDA is in use. Set MEMWATCH=1, or call "
        "memwatch.enable() before the first CUDA tensor is made.");
  }
  list.items[list.size] = listener.release();
  wait_for_writers();  // so that none sees the new size without the new item
  __atomic_store_n(&list.size, list.size + 1, __ATOMIC_RELEASE);
}

}  // namespace memwatch::gauges
