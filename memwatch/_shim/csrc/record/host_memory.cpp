#include "record/host_memory.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "figures.h"

namespace memwatch {
namespace {

std::string text_of_file(const std::string& path) {
  char text[4096];
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  const ssize_t size = read(file, text, sizeof text);
  close(file);
  return std::string(text, std::max<ssize_t>(size, 0));
}

int64_t number_after(const std::string& text, const std::string& key, int64_t unit = 1) {
  const size_t place = text.find(key);
  if (place == std::string::npos) return kUnknown;
  const char* const start = text.c_str() + place + key.size();
  char* end;
  const int64_t number = std::strtoll(start, &end, 10);
  return end == start ? kUnknown : number * unit;
}

}  // namespace

int64_t HostMemory::resident_bytes() {
  return number_after(text_of_file("/proc/self/statm"), " ", sysconf(_SC_PAGESIZE));
}

int64_t HostMemory::highest_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);  // the size is the process's, with no sum over its threads
  return usage.ru_maxrss * 1024;
}

int64_t HostMemory::available_bytes() {
  return number_after(text_of_file("/proc/meminfo"), "MemAvailable:", 1024);
}

int64_t HostMemory::cgroup_used_bytes() const {
  if (cgroup_.empty()) return kUnknown;
  int64_t used = number_after(text_of_file(cgroup_ + "/memory.current"), "");
  const std::string prefix = used == kUnknown ? "\ntotal_" : "\n";
  if (used == kUnknown) used = number_after(text_of_file(cgroup_ + "/memory.usage_in_bytes"), "");
  if (used == kUnknown) return kUnknown;
  const std::string statistics = "\n" + text_of_file(cgroup_ + "/memory.stat");
  for (const char* kind : {"active_file ", "inactive_file "}) {
    used -= std::max<int64_t>(0, number_after(statistics, prefix + kind));
  }
  return std::max<int64_t>(0, used);
}

int64_t HostMemory::cgroup_limit_bytes() const {
  if (cgroup_.empty()) return kUnknown;
  int64_t limit = number_after(text_of_file(cgroup_ + "/memory.max"), "");
  if (limit == kUnknown) limit = number_after(text_of_file(cgroup_ + "/memory.limit_in_bytes"), "");
  return limit >= int64_t{1} << 62 ? kUnknown : limit;  // which is version 1's way to say none
}

}  // namespace memwatch
