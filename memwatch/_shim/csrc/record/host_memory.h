// How much host memory the process, its cgroup and the machine have in use and to spare.
#pragma once

#include <cstdint>
#include <string>

namespace memwatch {

// Each figure is kUnknown where its file cannot be read.
class HostMemory {
 public:
  // `cgroup` is a folder of either version of the memory controller, or empty.
  HostMemory() = default;
  explicit HostMemory(std::string cgroup) : cgroup_(std::move(cgroup)) {}

  static int64_t resident_bytes();
  static int64_t highest_resident_bytes();  // which opens no file
  static int64_t available_bytes();
  // Without cached files, which fill any limit and are given up before anyone is killed.
  int64_t cgroup_used_bytes() const;
  int64_t cgroup_limit_bytes() const;

 private:
  std::string cgroup_;
};

}  // namespace memwatch
