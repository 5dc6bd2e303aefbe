// What the library exports for profiles.
#include <ATen/SequenceNumber.h>
#include <c10/core/TensorImpl.h>

#include "allocator/profiling/charging.h"
#include "allocator/profiling/codes.h"
#include "allocator/profiling/kinds.h"
#include "api/bridge.h"
#include "core/profile.h"
#include "record/libraries.h"
#include "record/profile_json.h"
#include "record/publisher.h"
#include "torch/nodes.h"

namespace memwatch::api {
namespace {

frames::Layout layout_of(const Bytes& packed) {
  frames::Layout layout{};
  packed.data.copy(reinterpret_cast<char*>(&layout), sizeof layout);
  return layout;
}

// Empty if the layout is so wrong that it leads to a bad address.
Bytes describe_frames(const Bytes& layout, int count) try {
  return {frames::describe(layout_of(layout), count)};
} catch (const std::exception&) {
  return {};
}

// Gives sites their frames. The lists say whose files are whose, by the starts of their paths.
void start_walking(const Bytes& layout, const std::vector<std::string>& user,
                   const std::vector<std::string>& library,
                   const std::vector<std::string>& compiler) {
  if (reinterpret_cast<void*>(PyCode_Type.free) !=
      PyType_GetSlot(reinterpret_cast<PythonObject*>(&PyCode_Type), kFreeSlot)) {
    throw std::runtime_error("This Python's types are not laid out as memwatch expects.");
  }
  Codes::Prefixes prefixes;
  for (const std::string& start : user) prefixes.emplace_back(start, Codes::kUser);
  for (const std::string& start : library) prefixes.emplace_back(start, Codes::kLibrary);
  for (const std::string& start : compiler) prefixes.emplace_back(start, Codes::kCompiler);
  site_finder::start(layout_of(layout), std::move(prefixes));
}

// Each is a code object, which is kept alive from now on, or None.
void set_landmarks(PythonObject* call, PythonObject* inner_call, PythonObject* backward_call,
                   PythonObject* optimizer_step) {
  const auto keep = [](PythonObject* code) -> uintptr_t {
    if (code == &_Py_NoneStruct) return site_finder::Landmarks::kNone;
    return reinterpret_cast<uintptr_t>(Object::sharing(code).release());
  };
  site_finder::set_landmarks(
      {{keep(call), keep(inner_call)}, keep(backward_call), keep(optimizer_step)});
}

void start_profiling(ProfileMode mode, bool shows_modules) {
  profile_mode = mode;
  profile::shows_modules = shows_modules;
  for_each_backend([](const Backend& backend) { backend.identify_blocks(); });
  for_each_ledger([](Ledger& ledger) {
    if (ledger.is_used()) profile::began_late = true;
  });
}

// Modules go by their id().
void add_module(uintptr_t parent, uintptr_t child, const Text& name) try {
  site_finder::add_module(parent, child, name.utf8);
} catch (const std::exception&) {
  // The job is building a model, and must not fail for the sake of a name.
}

template <auto kSetKind, sites::Kind kKind>
void note_kind(const c10::TensorImpl* tensor) try {
  c10::StorageImpl* const storage = tensor->unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr) return;
  const c10::DataPtr& block = storage->_mutable_data_ptr_no_checks();
  const c10::Device device = block.device();
  for_each_backend([&](const Backend& backend) {
    if (block.get() == nullptr || backend.device_type != static_cast<int>(device.type())) return;
    const int index = std::max<int>(device.index(), 0);
    const int space = is_on_host(backend.first_space) ? backend.first_space : index;
    kSetKind(ledger_of(space), block.get(), kKind);
  });
} catch (const std::bad_alloc&) {
  // The job must not fail for the sake of a kind.
}
constexpr auto note_parameter = note_kind<kinds::set_for_site_of, sites::Kind::kParameters>;
constexpr auto note_state = note_kind<kinds::set_for_block, sites::Kind::kState>;

// Returns whether this thread has activations that only a graph could be keeping.
bool settle_activations() { return site_finder::settle_activations(at::sequence_number::peek()); }

// `tensors` are all that Python has. A node is older than the nodes that keep it alive.
void settle_activations_of_dead_graphs(const std::vector<const c10::TensorImpl*>& tensors) {
  uint64_t first_dead_node = 0;
  for (const c10::TensorImpl* tensor : tensors) {
    const auto* const node = nodes::of_tensor(*tensor);
    if (node != nullptr) first_dead_node = std::max(first_dead_node, node->sequence_nr() + 1);
  }
  site_finder::settle_activations(first_dead_node);
}

// A snapshot's figures, and at the same instant the bytes of each module and phase.
auto read_modules(int device) {
  Moment sites;
  const Figures figures = current_ledger_of(device).read(kSnapshotWindow, sites);
  std::vector<std::tuple<std::string, const char*, int64_t>> parts;
  for (const profile::Part& part : profile::modules_of(profile::balanced(sites), SIZE_MAX)) {
    parts.emplace_back(part.name, kPhaseNames[int(part.phase)], part.bytes);
  }
  return std::tuple(if_trustworthy(device, figures), parts);
}

// The site's innermost module, optimizer or scope, which may be empty, and the phase.
std::tuple<std::string_view, const char*> module_of(SiteId site) {
  const auto [name, phase] = sites::module_of(site);
  return {sites::text_of(name), kPhaseNames[int(phase)]};
}

// What a profile's file would hold.
Bytes read_profile(int device, bool at_peak) {
  if (current_ledger_of(device).is_used()) backend_of(device).note_workspaces();
  const auto view = at_peak ? Composition::kSnapshotPeak : Composition::kNow;
  profile_json::View read{device, at_peak ? "peak" : "now", profile::read(device, view)};
  if (at_peak) read.curve = ledger_of(device).read_curve();
  return {profile_json::encode({read}, SIZE_MAX)};
}

// Its birth, above 16 bits for its site.
int64_t origin_of_block(int device, const void* address) {
  const Block block = ledger_of(device).block_at(address);
  return block.charge.birth << 16 | block.charge.site;
}

// A site's phase, and the line, function and file of its innermost frame that is not a library's.
// For a row such as "(other)", that is the function, and the file is empty.
auto place_of(SiteId site) {
  const sites::Frame& frame = sites::users_frame_of(site);
  return std::tuple(kPhaseNames[int(sites::site_of(site).phase)], frame.line,
                    sites::text_of(frame.function), sites::text_of(frame.file));
}

void note_wrapper(const Text& file, int line) { site_finder::note_wrapper(file.utf8, line); }

// 0 ends the pause.
void pause_allocations(int64_t nanoseconds) {
  charging::pause_for(std::chrono::nanoseconds(nanoseconds));
}

Callback answerer;

// The function is called on a new thread whenever `memwatch holders` asks.
void set_answerer(PythonObject* answer) {
  void (*const call)() = [] { answerer.call(); };
  publisher::answerer = answerer.set(answer) ? call : nullptr;
}

MEMWATCH_EXPORT(describe_frames, describe_frames, Gil::kHeld);
MEMWATCH_EXPORT(start_walking, start_walking, Gil::kHeld);
MEMWATCH_EXPORT(stop_walking, site_finder::stop, Gil::kHeld);
MEMWATCH_EXPORT(set_landmarks, set_landmarks, Gil::kHeld);
MEMWATCH_EXPORT(start_profiling, start_profiling, Gil::kReleased);
MEMWATCH_EXPORT(add_module, add_module, Gil::kHeld);
MEMWATCH_EXPORT(forget_module, site_finder::forget_module, Gil::kHeld);
MEMWATCH_EXPORT(note_parameter, note_parameter, Gil::kHeld);
MEMWATCH_EXPORT(note_wrapper, note_wrapper, Gil::kHeld);
MEMWATCH_EXPORT(note_state, note_state, Gil::kHeld);
MEMWATCH_EXPORT(settle_activations, settle_activations, Gil::kHeld);
MEMWATCH_EXPORT(settle_activations_of_dead_graphs, settle_activations_of_dead_graphs, Gil::kHeld);
MEMWATCH_EXPORT(end_step, finish_step, Gil::kHeld);
MEMWATCH_EXPORT(read_modules, read_modules, Gil::kHeld);
MEMWATCH_EXPORT(module_of, module_of, Gil::kHeld);
MEMWATCH_EXPORT(read_profile, read_profile, Gil::kReleased);
MEMWATCH_EXPORT(origin_of_block, origin_of_block, Gil::kHeld);
MEMWATCH_EXPORT(place_of, place_of, Gil::kHeld);
MEMWATCH_EXPORT(pause_allocations, pause_allocations, Gil::kHeld);
MEMWATCH_EXPORT(pause_backward_too, charging::pause_backward_too, Gil::kHeld);
MEMWATCH_EXPORT(is_paused, charging::is_thread_paused, Gil::kHeld);
MEMWATCH_EXPORT(set_library_bytes, libraries::set_bytes, Gil::kHeld);
MEMWATCH_EXPORT(set_answerer, set_answerer, Gil::kHeld);

}  // namespace
}  // namespace memwatch::api
