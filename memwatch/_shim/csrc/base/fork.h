// A forked child has none of its parent's other threads, so a lock that one of them held stays
// held. Each subsystem therefore holds its lock across a fork, or starts afresh in the child.
// A handler cannot throw, so it makes the new state where the old one was, and allocates nothing.
#pragma once

#include <pthread.h>

#include <map>

#include "base/locks.h"

namespace memwatch {

// Define one as a global, beside the state that it protects.
class ForkHandler {
 public:
  explicit ForkHandler(void (*in_child)()) { pthread_atfork(nullptr, nullptr, in_child); }

  // `before` takes locks of `rank`, and `after` releases them.
  ForkHandler(LockRank rank, void (*before)(), void (*after)(bool in_child)) {
    if (all().empty()) pthread_atfork(lock_all, unlock_all<false>, unlock_all<true>);
    all().insert({rank, {before, after}});
  }

 private:
  using Handlers = std::multimap<LockRank, std::pair<void (*)(), void (*)(bool)>>;

  static Handlers& all() {
    static Handlers& handlers = *new Handlers;
    return handlers;
  }

  static void lock_all() {
    for (const auto& [rank, handler] : all()) handler.first();
  }

  template <bool in_child>
  static void unlock_all() {
    for (const auto& [rank, handler] : all()) handler.second(in_child);
  }
};

}  // namespace memwatch
