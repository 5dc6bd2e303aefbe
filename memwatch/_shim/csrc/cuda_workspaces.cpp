#include "cuda_workspaces.h"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <shared_mutex>
#include <thread>

#include "cuda_mode.h"
#include "cuda_workspace_tables.h"
#include "ledger.h"
#include "threads.h"

namespace memwatch::cuda::workspaces {

std::atomic<bool> any_waiting{false};

namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::seconds kTimeToLaunch(1);

struct Workspace {
  DeviceIndex device;
  cudaStream_t stream;
  std::optional<PoolKey> home{};  // the pool that it was allocated in
  bool home_is_dead = false;
  bool is_held_back = false;
  std::set<PoolKey> users{};           // live pools with a graph that may use it
  std::set<PoolKey> possible_users{};  // pools with a capture under way
  pid_t capturing_thread = 0;
  std::map<pid_t, Clock::time_point> eager_work{};

  // Call as it leaves torch's table, under the table's lock, which stops new matmuls. One that
  // writes to an existing tensor has allocated nothing, so the only sign of it is that its thread
  // is still running after time enough to launch.
  void leave_table() {
    is_held_back = true;
    if (!home || capturing_thread == threads::own_id()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (threads::is_running(capturing_thread)) eager_work[capturing_thread] = Clock::now();
  }

  bool may_be_in_a_launch() const {
    return std::any_of(eager_work.begin(), eager_work.end(), [](const auto& work) {
      return work.first != threads::own_id() && Clock::now() - work.second < kTimeToLaunch;
    });
  }

  bool is_used() const { return !users.empty() || !possible_users.empty(); }

  // Its own pool's memory stays for as long as that pool's graphs do. Inductor counts on the block
  // being free then, and checks.
  bool is_used_outside_its_home() const {
    const auto has_other = [&](const std::set<PoolKey>& pools) {
      return pools.size() > (home && !home_is_dead ? pools.count(*home) : 0);
    };
    return has_other(users) || has_other(possible_users);
  }
};

// Lock order: torch's workspace table, then this. No other lock is taken under it, but
// leave_table() can sleep for a millisecond.
struct Known {
  std::mutex mutex;
  std::map<void*, Workspace> by_address;
  std::set<cudaStream_t> lasting_streams;
  std::set<PoolKey> examined;  // captures that have been through capture_is_ending()
};
Known& known = *new Known;
std::atomic<bool> any_known{false};

template <class Visit>
void for_each_of_torchs_tables(Visit visit) {
  for (const Table& table : torchs_tables()) {
    std::unique_lock table_guard(table.mutex);
    std::lock_guard guard(known.mutex);
    visit(table.entries);
  }
}

// Anything but a clear no counts as yes.
bool may_have_joined(cudaStream_t stream) {
  return known.lasting_streams.count(stream) == 0 || is_capturing(stream);
}

// Calls `on_new` for each workspace on `device` that was not known.
template <class OnNew>
void discover(DeviceIndex device, OnNew on_new) {
  for_each_of_torchs_tables([&](auto& entries) {
    for (auto& [key, entry] : entries) {
      const c10::DataPtr& block = block_of(entry);
      const auto stream = static_cast<cudaStream_t>(std::get<1>(key));
      // The default stream cannot be captured, and the shim never sees an older block freed.
      if (!block || block.device().index() != device || stream == nullptr ||
          block.get_deleter() == mode::native_deleter) {
        continue;
      }
      const auto [found, is_new] =
          known.by_address.try_emplace(block.get(), Workspace{device, stream});
      any_known = true;
      if (is_new) {
        found->second.capturing_thread = threads::own_id();
        on_new(found->second);
      }
    }
  });
}

void evict_unused_from_dead_pools() {
  for_each_of_torchs_tables([](auto& entries) {
    for (auto entry = entries.begin(); entry != entries.end();) {
      c10::DataPtr& block = block_of(entry->second);
      const auto found = known.by_address.find(block.get());
      if (found == known.by_address.end() || !found->second.home_is_dead ||
          found->second.is_used()) {
        ++entry;
        continue;
      }
      found->second.leave_table();
      block.release_context();  // freed by the caller, outside these locks
      entry = entries.erase(entry);
    }
  });
}

}  // namespace

void note_stream(c10::cuda::CUDAStream stream) {
  // An external stream's id is its address.
  if (stream.id() == reinterpret_cast<c10::StreamId>(stream.stream())) return;
  std::lock_guard guard(known.mutex);
  known.lasting_streams.insert(stream.stream());
}

void capture_begins(const PoolKey& pool) {
  discover(pool.first, [](Workspace&) {});
  std::lock_guard guard(known.mutex);
  for (auto& [address, workspace] : known.by_address) {
    if (workspace.device == pool.first && !workspace.is_held_back) {
      workspace.possible_users.insert(pool);
    }
  }
}

void capture_is_ending(const PoolKey& pool, cudaStream_t origin) {
  const auto may_be_used = [&](const Workspace& workspace) {
    return workspace.stream == origin || may_have_joined(workspace.stream);
  };
  discover(pool.first, [&](Workspace& workspace) {
    if (may_be_used(workspace)) workspace.home = pool;
  });
  std::lock_guard guard(known.mutex);
  known.examined.insert(pool);
  for (auto& [address, workspace] : known.by_address) {
    if (workspace.device != pool.first) continue;
    if (!may_be_used(workspace)) {
      workspace.possible_users.erase(pool);
    } else if (!workspace.is_held_back) {
      workspace.possible_users.insert(pool);
    }
  }
}

void capture_has_ended(const PoolKey& pool) {
  std::unique_lock guard(known.mutex);
  if (known.examined.erase(pool) == 0) {
    guard.unlock();
    discover(pool.first, [&](Workspace& workspace) {
      workspace.home = pool;
      workspace.possible_users.insert(pool);
    });
    guard.lock();
  }
  for (auto& [address, workspace] : known.by_address) {
    if (workspace.possible_users.erase(pool) != 0) workspace.users.insert(pool);
  }
}

void note_eager_work(cudaStream_t stream) noexcept {
  if (stream == nullptr || !any_known.load(std::memory_order_relaxed)) return;
  std::lock_guard guard(known.mutex);
  for (auto& [address, workspace] : known.by_address) {
    if (workspace.stream == stream && workspace.home && !workspace.is_held_back) {
      workspace.eager_work[threads::own_id()] = Clock::now();
    }
  }
}

bool hold_back(void* block) noexcept {
  if (!any_known.load(std::memory_order_relaxed)) return false;
  std::lock_guard guard(known.mutex);
  const auto found = known.by_address.find(block);
  if (found == known.by_address.end()) return false;
  Workspace& workspace = found->second;
  workspace.leave_table();
  if (workspace.is_used_outside_its_home()) return true;
  if (workspace.may_be_in_a_launch()) return any_waiting = true;
  known.by_address.erase(found);
  any_known = !known.by_address.empty();
  return false;
}

bool holds_a_block_in(const PoolKey& pool) {
  std::lock_guard guard(known.mutex);
  for (const auto& [address, workspace] : known.by_address) {
    if (workspace.is_held_back && workspace.home_is_dead && workspace.home == pool) return true;
  }
  return false;
}

bool excuse_all() {
  for (const Table& table : torchs_tables()) {
    const std::shared_lock guard(table.mutex, std::try_to_lock);
    if (!guard) return false;
    for (auto& [key, entry] : table.entries) {
      const c10::DataPtr& block = block_of(entry);
      if (block)
        ledger_of(block.device().index()).with_watch([&](Watch& watch) {
          watch.excuse(block.get());
        });
    }
  }
  return true;
}

bool are_allocated_by(const void* return_address) {
  const auto* const function = reinterpret_cast<const void*>(&at::cuda::allocateCUDABlasWorkspace);
  if (function == nullptr) return false;
  static const uintptr_t length = [&] {
    Dl_info library;
    void* symbol = nullptr;
    const bool is_found = dladdr1(function, &library, &symbol, RTLD_DL_SYMENT) && symbol != nullptr;
    return is_found ? static_cast<const Elf64_Sym*>(symbol)->st_size : 0;
  }();
  return reinterpret_cast<uintptr_t>(return_address) - reinterpret_cast<uintptr_t>(function) <
         length;
}

void pool_has_died(const PoolKey& pool) {
  std::lock_guard guard(known.mutex);
  for (auto& [address, workspace] : known.by_address) {
    workspace.users.erase(pool);
    workspace.home_is_dead |= workspace.home == pool;
  }
}

std::vector<void*> take_unused(bool evict) {
  std::vector<void*> unused;
  if (!any_known) return unused;
  if (evict && kMayRemoveEntries) evict_unused_from_dead_pools();
  std::lock_guard guard(known.mutex);
  any_waiting = false;
  for (auto each = known.by_address.begin(); each != known.by_address.end();) {
    const bool is_due = each->second.is_held_back && !each->second.is_used_outside_its_home();
    const bool must_wait = is_due && each->second.may_be_in_a_launch();
    if (must_wait) any_waiting = true;
    if (is_due && !must_wait) {
      unused.push_back(each->first);
      each = known.by_address.erase(each);
    } else {
      ++each;
    }
  }
  any_known = !known.by_address.empty();
  return unused;
}

}  // namespace memwatch::cuda::workspaces
