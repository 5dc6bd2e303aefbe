// Which module is whose child, so that a module on the stack can be named with no GIL.
//
// Modules are known by their addresses, which Python withdraws as each one is freed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace memwatch {

class ModuleTree {
 public:
  // A wrapper, such as DDP, gives its child an empty name, and is left out of paths. Returns
  // whether a path has changed: none does for the slice of a ModuleList that a forward makes at
  // each call.
  bool add(uintptr_t parent, uintptr_t child, std::string name) {
    const std::string before = path_of(child, false);
    const uint64_t parents_serial = known(parent).serial;
    auto& links = known(child).links;
    const auto is_stale = [&](const Link& link) { return !parent_of(link); };
    links.erase(std::remove_if(links.begin(), links.end(), is_stale), links.end());
    const auto is_same = [&](const Link& link) { return link.parent == parent; };
    if (links.size() < kMaxLinks && std::none_of(links.begin(), links.end(), is_same)) {
      links.push_back({parent, parents_serial, std::move(name)});
    }
    return path_of(child, known(child).is_in_a_site) != before;
  }

  // Returns whether any site has been named through it.
  bool forget(uintptr_t module) noexcept {
    const auto known = modules_.extract(module);
    return known && known.mapped().is_in_a_site;
  }

  // From the outermost module, whose own path is empty. A shared module keeps its first.
  std::string path_of(uintptr_t address, bool is_for_a_site) const {
    const auto found = modules_.find(address);
    const Module* module = found == modules_.end() ? nullptr : &found->second;
    std::vector<const Module*> seen;  // a child may hold its parent
    std::string path;
    while (module && std::count(seen.begin(), seen.end(), module) == 0 && seen.size() < kMaxDepth) {
      module->is_in_a_site |= is_for_a_site;
      const auto& links = seen.emplace_back(std::exchange(module, nullptr))->links;
      for (auto link = links.begin(); link != links.end() && !module; ++link) {
        if (!(module = parent_of(*link)) || link->name.empty()) continue;
        path = path.empty() ? link->name : link->name + "." + path;
      }
    }
    return path;
  }

 private:
  static constexpr size_t kMaxLinks = 4, kMaxDepth = 32;

  struct Link {
    uintptr_t parent;
    uint64_t parents_serial;  // since its address may be used again
    std::string name;
  };
  struct Module {
    uint64_t serial;
    std::vector<Link> links;
    mutable bool is_in_a_site = false;
  };

  Module& known(uintptr_t module) {
    return modules_.try_emplace(module, Module{++last_serial_, {}}).first->second;
  }

  const Module* parent_of(const Link& link) const noexcept {
    const auto found = modules_.find(link.parent);
    const bool is_alive = found != modules_.end() && found->second.serial == link.parents_serial;
    return is_alive ? &found->second : nullptr;
  }

  std::unordered_map<uintptr_t, Module> modules_;
  uint64_t last_serial_ = 0;
};

}  // namespace memwatch
