// One process's watch over host memory: at each look it measures, decides and writes.
#pragma once

#include <string>

#include "record/host/accountant.h"
#include "record/host/alarm.h"
#include "record/host/growth.h"
#include "record/profile_file.h"

namespace memwatch::host {

struct Options {
  Limits limits;
  std::string kill_counter;  // a file that has "oom_kill"
  std::string folder;
  int folder_mode = 0;  // or 0 to leave it to the umask
  // A worker's file is named by this, its PID and its start, so that its parent can find it.
  std::string worker_prefix;
  FilePlace account, profile;
  bool is_worker = false;
  int64_t inherited_bytes = 0;  // a forked worker's anonymous memory as it started
};

// What the thread wants of Python, as bits. As in memwatch/_startup/host_watching.py.
enum Request { kFollowObjects = 1, kSearch = 2, kWarn = 4 };

// What Python has told the thread.
struct Given {
  std::string process, notes;  // JSON
  bool has_record = false;
  int edition = 0;  // counts the changes
};

class Watch {
 public:
  struct Outcome {
    std::chrono::milliseconds delay{};  // until the next look
    int requests = 0;
    std::string account{};  // empty if it has not been written again
  };

  explicit Watch(const Options& options);

  Outcome look(const Given& given, bool is_last);

  bool keeps_an_account() const { return has_file_ && !options_.is_worker; }
  // The limit and the largest line, in a few words.
  std::string describe_briefly();

 private:
  bool is_the_one_to_tell(const Look& look) const;
  bool should_search(const Look& look);
  bool note_kills(const Look& look, bool must_read);
  std::string worker_path(pid_t pid, int64_t start_ticks) const;
  std::string encode_look(const Look& look);
  std::string encode_account(const Given& given, const std::string& latest, bool is_last) const;
  void write(const std::string& account, bool is_urgent);

  Options options_;
  Accountant accountant_;
  Rates rates_;
  Climb climb_;
  Alarm alarm_;
  ProfileFile profile_;
  const Clock::time_point started_ = Clock::now();
  Clock::time_point moved_at_ = started_;  // when a look last differed from the one before

  Look last_, written_;
  int64_t first_used_bytes_ = kUnknown, next_search_bytes_ = 0;
  bool has_file_ = false, has_rung_ = false, last_rang_for_folder_ = false;
  bool has_workers_notes_ = false;  // a worker has written what holds its memory
  int written_edition_ = 0;
  Clock::time_point written_at_{};

  std::string worst_;  // the look at the highest total, or at the last alarm
  int64_t highest_bytes_ = 0;
  int64_t peak_bytes_ = 0;  // of all looks, written or not, and of the spikes between them

  int64_t kill_count_ = kUnknown;
  Clock::time_point count_rose_at_{};
  pid_t killed_pid_ = 0;
};

}  // namespace memwatch::host
