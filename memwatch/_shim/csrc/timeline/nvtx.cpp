#include "timeline/nvtx.h"

#include <stdexcept>

#if __has_include(<nvtx3/nvToolsExtCounters.h>)
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCounters.h>

#include <array>

#include "core/ledger.h"

namespace memwatch::nvtx {
namespace {

nvtxDomainHandle_t domain;

constexpr std::array kCounterNames{"allocated", "reserved", "peak", "graph pools"};

struct Counters {
  bool is_registered = false;
  std::array<uint64_t, kCounterNames.size()> ids{};
  std::array<int64_t, kCounterNames.size()> values{-1, -1, -1, -1};
};
Counters counters[kMaxHostSpaces + kMaxDevices];

nvtxEventAttributes_t attributes_of(const char* text, Phase phase) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.category = static_cast<uint32_t>(phase);
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = text;
  return attributes;
}

uint64_t register_counter(int device, const char* name) noexcept {
  char text[64];
  std::snprintf(text, sizeof text, "%s %s bytes", space_name(device).c_str(), name);
  nvtxCounterAttr_t attributes{};
  attributes.structSize = sizeof attributes;
  attributes.schemaId = NVTX_PAYLOAD_ENTRY_TYPE_INT64;
  attributes.name = text;
  attributes.scopeId = NVTX_SCOPE_CURRENT_SW_PROCESS;
  return nvtxCounterRegister(domain, &attributes);
}

}  // namespace

void start() {
  if (is_on) return;
  domain = nvtxDomainCreateA("memwatch");  // loads the tool, if there is one
  for (uint32_t phase = 1; phase < kSpanPhases; ++phase) {
    nvtxDomainNameCategoryA(domain, phase, kPhaseNames[phase]);
  }
  is_on = true;
}

void push(Label label, Phase phase) noexcept {
  const auto attributes = attributes_of(labels::text_of(label).c_str(), phase);
  nvtxDomainRangePushEx(domain, &attributes);
}

void pop() noexcept { nvtxDomainRangePop(domain); }

uint64_t begin(Label label, Phase phase) noexcept {
  const auto attributes = attributes_of(labels::text_of(label).c_str(), phase);
  return nvtxDomainRangeStartEx(domain, &attributes);
}

void end(uint64_t range) noexcept { nvtxDomainRangeEnd(domain, range); }

void mark(const char* text) noexcept {
  const auto attributes = attributes_of(text, Phase::kNone);
  nvtxDomainMarkEx(domain, &attributes);
}

void sample(int device, const Amounts& amounts, int64_t peak_bytes) noexcept {
  Counters& own = counters[kMaxHostSpaces + device];
  const std::array values{amounts.allocated, amounts.reserved, peak_bytes, amounts.graph_pools};
  for (size_t i = 0; i < values.size(); ++i) {
    if (!own.is_registered) own.ids[i] = register_counter(device, kCounterNames[i]);
    if (values[i] != own.values[i]) nvtxCounterSampleInt64(domain, own.ids[i], values[i]);
  }
  own.is_registered = true;
  own.values = values;
}

}  // namespace memwatch::nvtx
#else
namespace memwatch::nvtx {

void start() {
  throw std::runtime_error(
      "MEMWATCH_NVTX needs the NVTX headers that come with a CUDA 13 build of torch. Install one, "
      "and run `memwatch build --force`.");
}

void push(Label, Phase) noexcept {}
void pop() noexcept {}
uint64_t begin(Label, Phase) noexcept { return 0; }
void end(uint64_t) noexcept {}
void mark(const char*) noexcept {}
void sample(int, const Amounts&, int64_t) noexcept {}

}  // namespace memwatch::nvtx
#endif
