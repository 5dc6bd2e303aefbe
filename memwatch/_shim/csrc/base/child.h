// A program that the shim runs, of which the job gets no SIGCHLD and no result from wait().
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "base/own_file.h"

namespace memwatch {

// wait() passes over a child that has no exit signal, but exec gives it one. So the program is the
// child of a keeper, which never calls exec. Like a thread, the keeper shares the memory and the
// descriptors of the thread that made it, and dies with it.
//
// Use it on a thread of the shim's, which blocks every signal.
class Child {
 public:
  // Returns when the program has closed its stdout.
  Child(std::vector<std::string> command, std::vector<std::string> environment)
      : command_(pointers_to(command)), environment_(pointers_to(environment)) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
    const auto reading = OwnFile::take(ends[0]);
    writing_ = fcntl(OwnFile::take(ends[1]).descriptor(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    keeper_ = clone(keep, stack_.data() + stack_.size(), CLONE_VM | CLONE_FILES, this);
    if (keeper_ < 0) {
      const std::system_error error(errno, std::generic_category());
      close(writing_);
      throw error;
    }
    // Until the pipe closes, the keeper is using this thread's errno and its cache of malloc's.
    for (ssize_t count; (count = read(reading.descriptor(), output_ + size_, kRoom - size_)) > 0;) {
      size_ += count;
    }
  }
  Child(const Child&) = delete;
  // The program, if it still runs, goes to whoever adopts orphans.
  ~Child() {
    if (waitpid(keeper_, nullptr, __WCLONE | WNOHANG) != 0) return;
    kill(keeper_, SIGKILL);
    waitpid(keeper_, nullptr, __WCLONE);
  }

  std::string output() const { return {output_, size_}; }

  void wait() const {
    siginfo_t ended;
    waitid(P_PID, keeper_, &ended, __WCLONE | WEXITED | WNOWAIT);
  }

 private:
  static std::vector<char*> pointers_to(std::vector<std::string>& texts) {
    std::vector<char*> pointers;
    for (std::string& text : texts) pointers.push_back(text.data());
    pointers.push_back(nullptr);
    return pointers;
  }

  static int keep(void* argument) {
    const Child& child = *static_cast<Child*>(argument);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != child.job_) return 0;  // which died before that call
    prctl(PR_SET_NAME, "memwatch");
    signal(SIGCHLD, SIG_DFL);
    const pid_t program = child.spawn();
    close(child.writing_);
    if (program > 0) waitpid(program, nullptr, 0);
    return 0;
  }

  pid_t spawn() const {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, writing_, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t program = 0;
    posix_spawnp(&program, command_[0], &actions, nullptr, command_.data(), environment_.data());
    posix_spawn_file_actions_destroy(&actions);
    return program;
  }

  static constexpr size_t kRoom = 1024;

  const std::vector<char*> command_, environment_;
  const pid_t job_ = getpid();
  std::vector<char> stack_ = std::vector<char>(1 << 18);
  int writing_ = -1;
  pid_t keeper_ = -1;
  char output_[kRoom];
  size_t size_ = 0;
};

}  // namespace memwatch
