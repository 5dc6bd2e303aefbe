// A file that the shim keeps open inside a job that knows nothing of it.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string_view>
#include <system_error>

namespace memwatch {

// Written with pwrite, not through a mapping, where a full disk or a truncation raises SIGBUS.
class OwnFile {
 public:
  // Takes a duplicate.
  explicit OwnFile(int descriptor)
      : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {
    if (descriptor_ < 0 || fstat(descriptor_, &identity_) != 0) {
      throw std::system_error(errno, std::generic_category());
    }
  }
  // Takes what open() or the like has just returned, and throws its error.
  static OwnFile take(int descriptor) {
    if (descriptor < 0) throw std::system_error(errno, std::generic_category());
    struct Closing {
      int original;
      ~Closing() { close(original); }
    } const closing{descriptor};
    return OwnFile(descriptor);
  }
  OwnFile(const OwnFile&) = delete;
  ~OwnFile() {
    if (struct stat status; is_still_ours(status)) close(descriptor_);
  }

  int descriptor() const noexcept { return descriptor_; }
  bool is_plain() const noexcept { return S_ISREG(identity_.st_mode); }

  // Returns null, or why the file can no longer be written.
  const char* write(std::string_view bytes, int64_t offset) const noexcept {
    struct stat status;
    if (!is_still_ours(status)) return "the job closed its file";
    if (status.st_nlink == 0) return "its file was deleted";
    while (!bytes.empty()) {
      errno = ENOSPC;
      const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
      if (written <= 0 && errno != EINTR) return std::strerror(errno);
      if (written > 0) bytes.remove_prefix(written), offset += written;
    }
    return nullptr;
  }

  // Returns whether the bit was set, and is now clear.
  bool clear_mode(mode_t bit) const noexcept {
    struct stat status;
    return is_still_ours(status) && (status.st_mode & bit) &&
           fchmod(descriptor_, status.st_mode & ~bit) == 0;
  }

  bool cut_to(int64_t size) const noexcept {
    struct stat status;
    return is_still_ours(status) && ftruncate(descriptor_, size) == 0;
  }

 private:
  // Where the table is shared, a job that closes every descriptor may get this number again.
  bool is_still_ours(struct stat& status) const noexcept {
    return fstat(descriptor_, &status) == 0 && status.st_dev == identity_.st_dev &&
           status.st_ino == identity_.st_ino;
  }

  const int descriptor_;
  struct stat identity_{};
};

}  // namespace memwatch
