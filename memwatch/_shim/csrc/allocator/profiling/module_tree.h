// Which module is whose child, so that sites and spans can name a module with no GIL.
//
// Modules are known by their addresses, which Python withdraws as each one is freed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/frames.h"
#include "core/labels.h"

namespace memwatch {

class ModuleTree {
 public:
  struct SpanName {
    Label label;
    bool is_wrapper;
  };

  // A wrapper, such as DDP, gives its child an empty name, and is left out of paths. Returns
  // whether a path has changed: none does for the slice of a ModuleList that a forward makes at
  // each call.
  bool add(uintptr_t parent, uintptr_t child, std::string name) {
    const std::string before = path_of(child, false);
    const uint64_t parents_serial = known(parent).serial;
    const bool is_wrapped = name.empty();
    if (is_wrapped) known(parent).wrapped = child;
    auto& links = known(child).links;
    const auto is_stale = [&](const Link& link) { return !parent_of(link); };
    links.erase(std::remove_if(links.begin(), links.end(), is_stale), links.end());
    const auto is_same = [&](const Link& link) { return link.parent == parent; };
    if (links.size() < kMaxLinks && std::none_of(links.begin(), links.end(), is_same)) {
      links.push_back({parent, parents_serial, std::move(name)});
    }
    const bool has_changed = path_of(child, known(child).is_in_a_site) != before;
    if (has_changed || is_wrapped) ++version_;
    return has_changed;
  }

  // Returns whether any site has been named through it.
  bool forget(uintptr_t module) noexcept {
    const auto known = modules_.extract(module);
    if (known && known.mapped().is_in_a_span) ++version_;
    return known && known.mapped().is_in_a_site;
  }

  // From the outermost module, whose own path is empty. A shared module keeps its first.
  std::string path_of(uintptr_t address, bool is_for_a_site, bool is_for_a_span = false) const {
    const auto found = modules_.find(address);
    const Module* module = found == modules_.end() ? nullptr : &found->second;
    std::vector<const Module*> seen;  // a child may hold its parent
    std::string path;
    while (module && std::count(seen.begin(), seen.end(), module) == 0 && seen.size() < kMaxDepth) {
      module->is_in_a_site |= is_for_a_site;
      module->is_in_a_span |= is_for_a_span;
      const auto& links = seen.emplace_back(std::exchange(module, nullptr))->links;
      for (auto link = links.begin(); link != links.end() && !module; ++link) {
        if (!(module = parent_of(*link)) || link->name.empty()) continue;
        path = path.empty() ? link->name : link->name + "." + path;
      }
    }
    return path;
  }

  // The path, or else the class. The module must be alive.
  std::string name_of(uintptr_t address, bool is_for_a_site) const {
    std::string name = path_of(address, is_for_a_site, !is_for_a_site);
    if (name.empty()) name = frames::class_name_of(address);
    if (name != "OptimizedModule") return name;
    const auto found = modules_.find(address);
    const bool has_original = found != modules_.end() && modules_.count(found->second.wrapped) != 0;
    return has_original ? frames::class_name_of(found->second.wrapped) : name;
  }

  SpanName span_name_of(uintptr_t address) {
    const auto found = modules_.find(address);
    if (found == modules_.end()) return {labels::intern(name_of(address, false), false), false};
    Module& module = found->second;
    if (module.labelled_in != version_) {
      module.label = labels::intern(name_of(address, false), false);
      module.labelled_in = version_;
    }
    return {module.label, module.wrapped != 0};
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
    uintptr_t wrapped = 0;
    uint64_t labelled_in = 0;  // that version of the tree
    Label label = kNoModule;
    mutable bool is_in_a_site = false, is_in_a_span = false;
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
  uint64_t last_serial_ = 0, version_ = 1;
};

}  // namespace memwatch
