// Whole files for memwatch's Python threads, which must not open any in the job's descriptor table.
// Each function returns 0 or an errno, and waits for the disk however long it takes.
#include <string_view>

#include "api/exporting.h"
#include "base/descriptors.h"
#include "base/own_file.h"
#include "base/worker.h"

namespace memwatch {
namespace {

// `use` returns false, with errno set, if it fails.
template <class Use>
int with_private_file(const char* path, int flags, int mode, Use use) noexcept try {
  int error = 0;
  const auto task = [&] {
    descriptors::make_private();
    const auto file = OwnFile::take(open(path, flags | O_CLOEXEC | O_NONBLOCK, mode));
    if (!use(file)) error = errno != 0 ? errno : EIO;
  };
  Worker().post(task).get();
  return error;
} catch (const std::system_error& error) {
  return error.code().value();
} catch (const std::exception&) {
  return ENOMEM;
}

}  // namespace

// `size` is the room in `bytes`, and becomes how much was read.
MEMWATCH_EXPORT int memwatch_read_file(const char* path, char* bytes, ssize_t* size) noexcept {
  return with_private_file(path, O_RDONLY, 0, [&](const OwnFile& file) {
    return (*size = pread(file.descriptor(), bytes, *size, 0)) >= 0;
  });
}

// Pages of zeros take no space.
MEMWATCH_EXPORT int memwatch_create_file(const char* path, const char* bytes, size_t size,
                                         int mode) noexcept {
  return with_private_file(path, O_WRONLY | O_CREAT | O_EXCL, mode, [&](const OwnFile& file) {
    constexpr size_t kPageBytes = 4096;
    for (size_t start = 0; start < size; start += kPageBytes) {
      const auto page = std::string_view(bytes, size).substr(start, kPageBytes);
      if (page.find_first_not_of('\0') != page.npos && file.write(page, start)) return false;
    }
    // A network's disk reports that it is full only when a descriptor is closed.
    return file.cut_to(size) && close(fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 3)) == 0;
  });
}

}  // namespace memwatch
