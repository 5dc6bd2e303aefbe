#include "record/publisher.h"

#include <memory>
#include <mutex>

#include "base/descriptors.h"
#include "base/fork.h"
#include "base/warning.h"
#include "base/worker.h"
#include "record/record_file.h"

namespace memwatch::publisher {
namespace {

constexpr std::chrono::milliseconds kQuestionPeriod{200};

struct Publication;

// A forked child starts afresh, since its parent's worker may have been in the middle of a write.
struct State {
  Mutex<LockRank::kRecordWrite> write_mutex;  // held across writes, so never by the job's threads
  // A new file is about to take the record's name, which unlinks the old one before start().
  bool has_successor = false;
  Mutex<LockRank::kPublication> current_mutex;
  std::shared_ptr<Publication> current;
};
State* const state = new State;

// Python's code must run with the job's descriptors, and a thread inherits its maker's.
void answer() noexcept try {
  const auto start = [] {
    if (const auto function = answerer.load()) threads::start(function);
  };
  warning_writer ? void(warning_writer->post(start)) : start();
} catch (const std::exception&) {
}

// Only its worker touches the file, whose descriptor means nothing to other threads.
struct Record {
  std::unique_ptr<RecordFile> file;
  std::chrono::milliseconds since_last_question{};

  void write(RecordFile::Occasion occasion) noexcept {
    if (!file) return;
    std::unique_lock turn(state->write_mutex);
    const char* const cause = file->write(occasion);
    const bool is_news = cause != nullptr && !state->has_successor && occasion != RecordFile::kLast;
    turn.unlock();
    if (is_news && !has_warned.exchange(true)) {
      warn("The record is no longer written, because of this: ", cause,
           ". The job runs on without metrics; check MEMWATCH_DIR.");
    }
    if (cause != nullptr || occasion == RecordFile::kLast) file.reset();
  }

  // Returns the time until the next tick.
  Worker::Clock::duration tick() noexcept {
    write(RecordFile::kTick);
    if (!file) return RecordFile::kTickPeriod;  // it may be about to get its file
    since_last_question += file->tick_period();
    if (since_last_question >= kQuestionPeriod) {
      since_last_question = {};
      if (file->take_question()) answer();
    }
    return file->tick_period();
  }
};

struct Publication {
  const std::shared_ptr<Record> record = std::make_shared<Record>();
  Worker worker{[own = record] { return own->tick(); }, RecordFile::kTickPeriod};
  bool is_in_the_jobs_table = true;

  void write(RecordFile::Occasion occasion) noexcept try {
    if (occasion == RecordFile::kLast || !worker.is_stuck()) {
      if (worker.run([own = record, occasion] { own->write(occasion); })) return;
    }
    if (!has_warned.exchange(true)) {
      warn("The record is out of date, because of this: ", "its disk does not answer",
           ". The job runs on; check MEMWATCH_DIR.");
    }
  } catch (const std::exception&) {
  }
};

const ForkHandler fork_handler(
    LockRank::kPublication, [] { state->current_mutex.lock(); },
    [](bool in_child) {
      state->current_mutex.unlock();
      if (!in_child) return;
      // A child that kept the file open would keep its parent's record looking alive.
      Publication* const parents = state->current.get();
      new (state) State;
      if (parents && parents->is_in_the_jobs_table) parents->record->file.reset();
      RecordFile::forget_parents_past();
    });

std::shared_ptr<Publication> replace_current(std::shared_ptr<Publication> next) noexcept {
  std::lock_guard guard(state->current_mutex);
  return std::exchange(state->current, std::move(next));
}

}  // namespace

void write_once(int descriptor, int64_t offset, std::vector<int> devices, std::string cgroup,
                std::string profile, std::string temporary, int mode) {
  std::lock_guard guard(state->write_mutex);
  RecordFile::set_paths(cgroup, {profile, temporary, mode});
  RecordFile file(descriptor, offset, std::move(devices));
  if (const char* cause = file.write(RecordFile::kFirst)) throw std::runtime_error(cause);
  state->has_successor = true;
}

void start(int descriptor, int64_t offset, std::vector<int> devices) {
  const auto next = std::make_shared<Publication>();
  const auto take_the_file = [&] {
    next->is_in_the_jobs_table = !descriptors::make_private(descriptor);
    next->record->file = std::make_unique<RecordFile>(descriptor, offset, std::move(devices));
    if (!next->is_in_the_jobs_table) close(descriptor);
  };
  next->worker.post(take_the_file).get();
  if (const auto earlier = replace_current(next)) {
    earlier->worker.post([&] { earlier->record->file.reset(); }).get();
  }
  std::lock_guard guard(state->write_mutex);
  state->has_successor = false;
}

void publish_now() noexcept {
  std::unique_lock lock(state->current_mutex);
  const auto publication = state->current;
  lock.unlock();
  if (publication) publication->write(RecordFile::kUrgent);
}

void stop() noexcept {
  if (const auto last = replace_current(nullptr)) last->write(RecordFile::kLast);
}

}  // namespace memwatch::publisher
