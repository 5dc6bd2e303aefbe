// What the library exports for profiles. See memwatch/_shim/profiling.py.
#include <c10/core/TensorImpl.h>

#include "allocator/profiling/charging.h"
#include "api/exporting.h"
#include "core/profile.h"
#include "record/libraries.h"
#include "record/profile_json.h"
#include "record/publisher.h"

#ifdef MEMWATCH_CUDA
#include "allocator/cuda/counting/late_start.h"
#include "api/cuda/shim.h"
#endif

namespace memwatch {

MEMWATCH_EXPORT const char* memwatch_describe_frames(const frames::Layout* layout,
                                                     int count) noexcept {
  return lasting_text([&] { return frames::describe(*layout, count); });
}

MEMWATCH_EXPORT const char* memwatch_start_walking(const frames::Layout* layout,
                                                   const char* prefixes) noexcept {
  return message_of_failure([&] {
    if (reinterpret_cast<void*>(PyCode_Type.free) !=
        PyType_GetSlot(reinterpret_cast<PythonObject*>(&PyCode_Type), kFreeSlot)) {
      throw std::runtime_error("This Python's types are not laid out as memwatch expects.");
    }
    charging::follow_optimizers();
    site_finder::start(*layout, prefixes);
  });
}

MEMWATCH_EXPORT void memwatch_stop_walking() noexcept { site_finder::stop(); }

MEMWATCH_EXPORT void memwatch_set_landmarks(const site_finder::Landmarks* landmarks) noexcept {
  site_finder::set_landmarks(*landmarks);
}

MEMWATCH_EXPORT const char* memwatch_start_profiling(ProfileMode mode) noexcept {
  return message_of_failure([&] {
    profile_mode = mode;
#ifdef MEMWATCH_CUDA
    cuda::late_start::need_trace();
#endif
    for_each_ledger([](Ledger& ledger) {
      if (ledger.is_used()) profile::began_late = true;
    });
  });
}

MEMWATCH_EXPORT void memwatch_add_module(uintptr_t parent, uintptr_t child,
                                         const char* name) noexcept {
  message_of_failure([&] { site_finder::add_module(parent, child, name); });
}

MEMWATCH_EXPORT void memwatch_forget_module(uintptr_t module) noexcept {
  site_finder::forget_module(module);
}

// Whichever site made this parameter's storage is one that makes parameters.
MEMWATCH_EXPORT void memwatch_note_parameter(const c10::TensorImpl* tensor) noexcept {
  c10::StorageImpl* const storage = tensor->unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr) return;
  const c10::DataPtr& block = storage->_mutable_data_ptr_no_checks();
  const c10::Device device = block.device();
  if (block.get() == nullptr || !(device.is_cpu() || (device.is_cuda() && device.index() >= 0)))
    return;
  const Charge charge =
      ledger_of(device.is_cpu() ? kCpu : device.index()).block_at(block.get()).charge;
  sites::set_kind(charge.site, sites::Kind::kParameters);
}

MEMWATCH_EXPORT const char* memwatch_read_profile(int device, bool at_peak) noexcept {
  return lasting_text([&] {
#ifdef MEMWATCH_CUDA
    if (device != kCpu && ledger_of(device).is_used()) cuda::note_workspaces();
#endif
    const auto view = at_peak ? Composition::kSnapshotPeak : Composition::kNow;
    return profile_json::encode({{device, at_peak ? "peak" : "now", profile::read(device, view)}},
                                SIZE_MAX);
  });
}

// Its birth, above 16 bits for its site.
MEMWATCH_EXPORT int64_t memwatch_origin_of_block(int device, const void* address) noexcept {
  const Block block = ledger_of(device).block_at(address);
  return block.birth << 16 | block.charge.site;
}

// The phase, line, function and file, each on a line of its own.
MEMWATCH_EXPORT const char* memwatch_describe_site(SiteId site) noexcept {
  return lasting_text([&] {
    const sites::Frame& frame = sites::users_frame_of(site);
    return std::string(sites::text_of(sites::site_of(site).phase)) + "\n" +
           std::to_string(frame.line) + "\n" + std::string(sites::text_of(frame.function)) + "\n" +
           std::string(sites::text_of(frame.file));
  });
}

MEMWATCH_EXPORT void memwatch_pause_allocations(int64_t nanoseconds) noexcept {
  charging::pause_for(std::chrono::nanoseconds(nanoseconds));
}

MEMWATCH_EXPORT void memwatch_pause_backward_too() noexcept { charging::pause_backward_too(); }

MEMWATCH_EXPORT bool memwatch_is_thread_paused(pthread_t thread) noexcept {
  return charging::is_thread_paused(thread);
}

MEMWATCH_EXPORT void memwatch_set_library_bytes(int device, const char* name,
                                                int64_t bytes) noexcept {
  message_of_failure([&] { libraries::set_bytes(device, name, bytes); });
}

MEMWATCH_EXPORT void memwatch_set_answerer(void (*answer)()) noexcept {
  publisher::answerer = answer;
}

}  // namespace memwatch
