// torch's tables of cuBLAS workspaces, in each of the forms that they have had.
#pragma once

#include <c10/core/Allocator.h>

#include <array>
#include <map>
#include <shared_mutex>
#include <tuple>

// Declared here because torch's header needs those of cuBLAS, cuSPARSE and cuSOLVER.
// memwatch/_shim/interface.py checks it against that header, and names the form.
namespace at::cuda {

#ifdef MEMWATCH_WORKSPACES_SIZED
using WorkspaceEntries = std::map<std::tuple<void*, void*>, std::pair<c10::DataPtr, size_t>>;
#else
using WorkspaceEntries = std::map<std::tuple<void*, void*>, c10::DataPtr>;
#endif

#ifdef MEMWATCH_WORKSPACES_UNLOCKED
using WorkspaceMapWithMutex = WorkspaceEntries;
#else
struct WorkspaceMapWithMutex {
  WorkspaceEntries map;
  std::shared_mutex mutex;
};
#endif

C10_IMPORT WorkspaceMapWithMutex& cublas_handle_stream_to_workspace();
C10_IMPORT WorkspaceMapWithMutex& cublaslt_handle_stream_to_workspace();

// Null before 2.15. It is never called.
[[gnu::weak, gnu::visibility("default")]] c10::DataPtr allocateCUDABlasWorkspace(size_t size);

}  // namespace at::cuda

namespace memwatch::cuda::workspaces {

struct Table {
  at::cuda::WorkspaceEntries& entries;
  std::shared_mutex& mutex;
};

#ifdef MEMWATCH_WORKSPACES_UNLOCKED
// torch's threads search these with no lock, so the shim may do as much, but must remove nothing.
constexpr bool kMayRemoveEntries = false;
inline Table table_of(at::cuda::WorkspaceEntries& entries) {
  static auto& among_our_threads = *new std::shared_mutex;
  return {entries, among_our_threads};
}
#else
constexpr bool kMayRemoveEntries = true;
inline Table table_of(at::cuda::WorkspaceMapWithMutex& table) { return {table.map, table.mutex}; }
#endif

inline std::array<Table, 2> torchs_tables() {
  return {table_of(at::cuda::cublas_handle_stream_to_workspace()),
          table_of(at::cuda::cublaslt_handle_stream_to_workspace())};
}

inline c10::DataPtr& block_of(c10::DataPtr& entry) { return entry; }
inline c10::DataPtr& block_of(std::pair<c10::DataPtr, size_t>& entry) { return entry.first; }

}  // namespace memwatch::cuda::workspaces
