// Preloaded, it holds up every call on a file in $HUNG_DISK for as long as $HUNG_DISK.hangs exists.
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

namespace {

void wait_for(const char* path) {
  static const char* const disk = getenv("HUNG_DISK");
  if (strncmp(path, disk, strlen(disk)) != 0 || path[strlen(disk)] != '/') return;
  char flag[PATH_MAX];
  snprintf(flag, sizeof flag, "%s.hangs", disk);
  while (access(flag, F_OK) == 0) usleep(10'000);
}

void wait_for(int descriptor) {
  char link[64], path[PATH_MAX] = {};
  snprintf(link, sizeof link, "/proc/thread-self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) > 0) wait_for(path);
}

}  // namespace

// Each of these takes the file first, and at most three more arguments of a register each.
#define HANGS(Result, name, File)                                            \
  extern "C" Result hanging_##name(File, long, long, long) asm(#name);       \
  Result hanging_##name(File file, long a, long b, long c) {                 \
    static const auto real = dlsym(RTLD_NEXT, #name);                        \
    wait_for(file);                                                          \
    return reinterpret_cast<decltype(&hanging_##name)>(real)(file, a, b, c); \
  }

HANGS(int, open, const char*)
HANGS(int, open64, const char*)
HANGS(int, mkdir, const char*)
HANGS(int, unlink, const char*)
HANGS(long, pwrite, int)
HANGS(long, pwrite64, int)
HANGS(int, close, int)
