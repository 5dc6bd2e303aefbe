// What other libraries say that they hold on each GPU. Python asks them, and the record shows it.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "base/fork.h"
#include "base/locks.h"

namespace memwatch::libraries {

using Bytes = std::map<std::string, int64_t>;

struct State {
  Mutex<LockRank::kLeaf> mutex;
  std::map<int, Bytes> by_device;
};
inline State* const state = new State;
inline const ForkHandler fork_handler([] { new (state) State; });

inline void set_bytes(int device, const std::string& name, int64_t bytes) {
  std::lock_guard guard(state->mutex);
  state->by_device[device][name] = bytes;
}

inline Bytes bytes_on(int device) {
  std::lock_guard guard(state->mutex);
  return state->by_device[device];
}

}  // namespace memwatch::libraries
