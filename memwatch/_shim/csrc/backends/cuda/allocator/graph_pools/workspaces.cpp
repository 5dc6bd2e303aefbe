#include "backends/cuda/allocator/graph_pools/workspaces.h"

#include <dlfcn.h>
#include <elf.h>

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <shared_mutex>

#include "backends/cuda/allocator/mode.h"
#include "backends/cuda/torch/workspace_tables.h"
#include "base/threads.h"
#include "core/ledger.h"

namespace memwatch::cuda::workspaces {

namespace {

struct Workspace {
  DeviceIndex device;
  void* handle;
  cudaStream_t stream;
  std::optional<Block> home;  // as it is listed, if it is in a pool
  bool home_is_dead = false;
  bool is_held_back = false;
  std::set<PoolKey> users{};           // live pools with a graph that may use it
  std::set<PoolKey> possible_users{};  // pools with a capture under way
  retention::Launch launch{};

  bool is_in(const PoolKey& pool) const { return home && PoolKey{device, home->pool} == pool; }
  bool is_this_threads() const { return home && home->thread == threads::serial(); }
  bool is_used() const { return !users.empty() || !possible_users.empty(); }

  // Its own pool's memory stays for as long as that pool's graphs do. Inductor counts on the block
  // being free then, and checks.
  bool is_used_outside_its_home() const {
    const auto has_other = [&](const std::set<PoolKey>& pools) {
      return pools.size() > (home && !home_is_dead ? pools.count({device, home->pool}) : 0);
    };
    return has_other(users) || has_other(possible_users);
  }
};

// A matmul that may have fetched a workspace before that left torch's table.
struct Launch {
  uint32_t thread;
  void* handle;
  graphs::Tick since;
};

struct Known {
  Mutex<LockRank::kWorkspaces> mutex;
  std::map<void*, Workspace> by_address;
  std::list<std::shared_ptr<const Launch>> launches;
  std::set<cudaStream_t> lasting_streams;
  std::set<PoolKey> examined;    // captures that have been through capture_is_ending()
  std::atomic<bool> any{false};  // lets most frees go without the lock
};
Known& known = *new Known;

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

template <class IsOver>
void end_launches(IsOver is_over) {
  auto& launches = known.launches;
  launches.remove_if([&](const auto& launch) { return is_over(*launch); });
}

// Calls `on_new` for each workspace on `device` that was not known.
template <class OnNew>
void discover(DeviceIndex device, OnNew on_new) {
  for_each_of_torchs_tables([&](auto& entries) {
    for (auto& [key, entry] : entries) {
      const c10::DataPtr& block = block_of(entry);
      void* const handle = std::get<0>(key);
      const auto stream = static_cast<cudaStream_t>(std::get<1>(key));
      // The default stream cannot be captured, and the shim never sees an older block freed.
      if (!block || block.device().index() != device || stream == nullptr ||
          block.get_deleter() == mode::native_deleter || known.by_address.count(block.get())) {
        continue;
      }
      const auto home = ledger_of(device).with_blocks([&](BlockTable& table, BlockObserver*) {
        const Block* const listed = table.find(block.get());
        if (!listed) table.add(block.get(), {}).is_ignored = true;  // so that its free is looked at
        return listed && listed->pool != kNoPool ? std::optional(*listed) : std::nullopt;
      });
      on_new(known.by_address[block.get()] = {device, handle, stream, home});
      known.any = true;
      // Whichever thread has the handle now has gone on to another matmul.
      end_launches([&](const Launch& launch) {
        return home && launch.handle == handle && launch.since < home->born;
      });
    }
  });
}

}  // namespace

void note_stream(c10::cuda::CUDAStream stream) {
  if (is_external(stream)) return;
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
  discover(pool.first, [](Workspace&) {});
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
    discover(pool.first, [&](Workspace& workspace) { workspace.possible_users.insert(pool); });
    guard.lock();
  }
  for (auto& [address, workspace] : known.by_address) {
    if (workspace.possible_users.erase(pool) != 0) workspace.users.insert(pool);
  }
}

void this_thread_is_in_no_matmul() {
  std::lock_guard guard(known.mutex);
  end_launches([](const Launch& launch) { return launch.thread == threads::serial(); });
}

bool take_over(void* block) noexcept {
  if (!known.any.load(std::memory_order_relaxed)) return false;
  std::lock_guard guard(known.mutex);
  const auto found = known.by_address.find(block);
  if (found == known.by_address.end()) return false;
  Workspace& workspace = found->second;
  workspace.is_held_back = true;
  if (workspace.home && !workspace.is_this_threads()) {
    const Launch launch{workspace.home->thread, workspace.handle, graphs::now()};
    try {
      workspace.launch = known.launches.emplace_back(std::make_shared<Launch>(launch));
    } catch (const std::bad_alloc&) {
      known.by_address.erase(found);  // the block is never freed, since a matmul may yet use it
    }
  }
  return true;
}

bool holds_a_block_in(const PoolKey& pool) {
  std::lock_guard guard(known.mutex);
  for (const auto& [address, workspace] : known.by_address) {
    if (workspace.is_held_back && workspace.home_is_dead && workspace.is_in(pool)) return true;
  }
  return false;
}

bool for_each(const std::function<void(c10::DataPtr&)>& visit) {
  for (const Table& table : torchs_tables()) {
    const std::shared_lock guard(table.mutex, std::try_to_lock);
    if (!guard) return false;
    for (auto& [key, entry] : table.entries) {
      if (c10::DataPtr& block = block_of(entry)) visit(block);
    }
  }
  return true;
}

// Found as the shim loads. Later, that would take the loader's lock under the lock of the sites.
static const auto allocating_code = [] {
  const auto* const function = reinterpret_cast<const void*>(&at::cuda::allocateCUDABlasWorkspace);
  Dl_info library;
  void* symbol = nullptr;
  const bool is_found = function && dladdr1(function, &library, &symbol, RTLD_DL_SYMENT) && symbol;
  return std::pair<uintptr_t, uintptr_t>(
      reinterpret_cast<uintptr_t>(function),
      is_found ? static_cast<const Elf64_Sym*>(symbol)->st_size : 0);
}();

bool are_allocated_by(const void* return_address) {
  const auto [start, length] = allocating_code;
  return reinterpret_cast<uintptr_t>(return_address) - start < length;
}

void pool_has_died(const PoolKey& pool) {
  std::lock_guard guard(known.mutex);
  for (auto& [address, workspace] : known.by_address) {
    workspace.users.erase(pool);
    workspace.home_is_dead |= workspace.is_in(pool);
  }
}

void evict_unused() {
  if (!known.any || !kMayRemoveEntries) return;
  for_each_of_torchs_tables([](auto& entries) {
    for (auto entry = entries.begin(); entry != entries.end();) {
      c10::DataPtr& block = block_of(entry->second);
      const auto found = known.by_address.find(block.get());
      if (found == known.by_address.end() || !found->second.home_is_dead ||
          !found->second.is_this_threads() || found->second.is_used()) {
        ++entry;
        continue;
      }
      found->second.is_held_back = true;
      block.release_context();  // freed by whoever takes it, outside these locks
      entry = entries.erase(entry);
    }
  });
}

std::vector<Unused> take_unused() {
  std::vector<Unused> unused;
  if (!known.any) return unused;
  std::lock_guard guard(known.mutex);
  for (auto each = known.by_address.begin(); each != known.by_address.end();) {
    if (each->second.is_held_back && !each->second.is_used_outside_its_home()) {
      unused.push_back({each->first, each->second.launch});
      each = known.by_address.erase(each);
    } else {
      ++each;
    }
  }
  known.any = !known.by_address.empty();
  return unused;
}

}  // namespace memwatch::cuda::workspaces
