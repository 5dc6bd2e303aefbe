#include "timeline/timeline.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <set>

#include "base/descriptors.h"
#include "base/fork.h"
#include "base/warning.h"
#include "base/worker.h"
#include "core/events.h"
#include "core/ledger.h"
#include "timeline/timeline_file.h"

namespace memwatch::timeline {
namespace {

constexpr std::chrono::milliseconds kTurn(100);

struct Writer {
  std::map<uint64_t, TimelineFile> files;
  events::Batch batch;

  void write() noexcept {
    if (files.empty() || !events::is_on) return;
    try {
      events::take(batch);
      for (auto& [seed, file] : files) file.add(batch);
    } catch (const std::exception& error) {
      warn("The timeline has stopped, because of this: ", error.what(), ". The job runs on.");
      files.clear();
    }
    rest_if_not_needed();
  }

  void rest_if_not_needed() noexcept {
    const auto is_finished = [](const auto& entry) { return entry.second.is_finished(); };
    if (!std::all_of(files.begin(), files.end(), is_finished)) return;
    events::close();
    batch = {};
  }

  void start(const char* path, const char* title, int64_t max_bytes, uint64_t seed) {
    write();
    // Not blocking, or a FIFO would hold the thread here.
    const auto opened =
        OwnFile::take(open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_CLOEXEC, 0666));
    if (!opened.is_plain()) throw std::runtime_error("it is not a plain file");
    files.try_emplace(seed, opened.descriptor(), path, title, max_bytes, seed);
    if (!events::is_on) events::open();
    for_each_ledger([](Ledger& ledger) { ledger.announce_if_used(); });
  }

  bool stop(uint64_t seed) {
    write();
    auto stopping = files.extract(seed);
    if (stopping.empty()) return true;
    rest_if_not_needed();
    stopping.mapped().finish();
    return stopping.mapped().has_events();
  }
};

// A worker, with the writer that only it touches.
struct Session {
  const std::shared_ptr<Writer> writer = std::make_shared<Writer>();
  Worker worker{[own = writer] {
                  own->write();
                  return kTurn;
                },
                kTurn};
};

// There is a session for as long as a timeline is open, or is still being closed.
struct Timelines {
  Mutex<LockRank::kLeaf> mutex;  // never held across a wait
  std::set<uint64_t> seeds;
  std::shared_ptr<Session> session;

  std::shared_ptr<Session> current() {
    std::lock_guard guard(mutex);
    return session;
  }

  std::shared_ptr<Session> add(uint64_t seed) {
    std::lock_guard guard(mutex);
    if (!session) {
      session = std::make_shared<Session>();
      session->worker.post([] { descriptors::make_private(); });
    }
    seeds.insert(seed);
    return session;
  }

  void remove(uint64_t seed) {
    std::lock_guard guard(mutex);
    if (seeds.erase(seed) != 0 && seeds.empty()) session.reset();
  }
};
Timelines* const timelines = new Timelines;

// The files are the parent's, and its worker may be in the middle of a write.
const ForkHandler fork_handler([] { new (timelines) Timelines; });

}  // namespace

void start(const char* path, const char* title, int64_t max_bytes, uint64_t seed) try {
  const auto session = timelines->add(seed);
  session->worker.post([&] { session->writer->start(path, title, max_bytes, seed); }).get();
} catch (const std::exception&) {
  stop(seed);
  throw;
}

void set_title(uint64_t seed, const char* title) {
  const auto session = timelines->current();
  if (!session) return;
  session->worker.run([writer = session->writer, seed, text = std::string(title)] {
    const auto found = writer->files.find(seed);
    if (found != writer->files.end()) found->second.set_title(text);
  });
}

bool stop(uint64_t seed) noexcept try {
  const auto session = timelines->current();
  if (!session) return true;
  const auto has_events = std::make_shared<bool>(true);
  const bool is_done = session->worker.run([writer = session->writer, seed, has_events] {
    *has_events = writer->stop(seed);
    timelines->remove(seed);
  });
  if (is_done) return *has_events;
  warn("The timeline may lack its end, because of this: ", "its disk does not answer",
       ". The job runs on.");
  return true;
} catch (const std::exception&) {
  return true;
}

void write_now() noexcept try {
  if (!events::is_on) return;
  const auto session = timelines->current();
  if (!session || session->worker.is_stuck()) return;
  session->worker.run([writer = session->writer] { writer->write(); });
} catch (const std::exception&) {
}

}  // namespace memwatch::timeline
