#include "record/listener.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cstddef>
#include <optional>

#include "base/child.h"
#include "base/descriptors.h"
#include "base/fork.h"
#include "base/own_file.h"
#include "base/warning.h"
#include "base/worker.h"

namespace memwatch::listener {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxQuickDeaths = 3;

std::atomic<bool> is_attending{false}, may_warn{false};
const ForkHandler fork_handler([] { is_attending = false; });

// As a container's first process does. A server that detached itself would become its child.
bool adopts_orphans() {
  int is_subreaper = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
  return is_subreaper != 0 || getpid() == 1;
}

// Nothing is ever sent or read: the server only counts who is connected.
class Connection {
 public:
  // Not blocking, since the server may be stopped.
  Connection()
      : socket_(OwnFile::take(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0))) {}

  bool open(const std::string& name) const {
    sockaddr_un address{AF_UNIX, {}};
    const size_t size = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
    return connect(socket_.descriptor(), reinterpret_cast<sockaddr*>(&address),
                   offsetof(sockaddr_un, sun_path) + 1 + size) == 0;
  }

  void wait_for_its_end() const {
    pollfd end{socket_.descriptor(), POLLRDHUP, 0};
    while (poll(&end, 1, -1) < 0 && errno == EINTR) continue;
  }

 private:
  const OwnFile socket_;
};

class Attendance {
 public:
  Attendance(const std::string& name, const std::vector<std::string>& command,
             const std::vector<std::string>& environment)
      : name_(name), command_(command), environment_(environment) {}

  void join() try {
    while (!has_given_up_ && !connection_) {
      if (quick_deaths_++ == kMaxQuickDeaths) {
        throw std::runtime_error("Its server keeps ending. Run `memwatch serve` to see why.");
      }
      if (connection_.emplace().open(name_)) return;
      start_server();
      if (!connection_->open(name_)) connection_.reset();
    }
  } catch (const std::exception& error) {
    has_given_up_ = true;
    if (may_warn) {
      warn("MEMWATCH_LISTEN is not served. ", error.what(),
           " The job runs on, and `memwatch serve` on another port can show it.");
    } else {
      is_attending = false;  // so that it is tried again, aloud, once there is a record
    }
  }

  // Ends by closing all on this thread, in whose table it is.
  void finish(bool stays) {
    for (; stays && !has_given_up_; join()) {
      const auto joined = Worker::Clock::now();
      connection_->wait_for_its_end();
      if (Worker::Clock::now() - joined > 10s) quick_deaths_ = 0;
      connection_.reset();
      // The kernel closes the server's sockets one by one. An adopter goes first, since a server
      // that one of its descendants starts leaves again.
      std::this_thread::sleep_for(adopts_orphans() ? 50ms : 500ms);
    }
    connection_.reset();
    server_.reset();
  }

 private:
  void start_server() {
    const bool stays = adopts_orphans();
    auto command = command_;
    command.push_back(stays ? "stay" : "detach");
    if (server_) server_->wait();
    server_.emplace(std::move(command), environment_);
    const std::string fault = server_->output();
    if (!stays || !fault.empty()) server_->wait(), server_.reset();
    if (!fault.empty()) throw std::runtime_error(fault);
  }

  const std::string name_;
  const std::vector<std::string> command_, environment_;
  std::optional<Child> server_;
  std::optional<Connection> connection_;
  int quick_deaths_ = 0;
  bool has_given_up_ = false;
};

}  // namespace

void join(const std::string& name, const std::vector<std::string>& command,
          const std::vector<std::string>& environment, bool has_record) {
  may_warn = has_record;
  const bool stays = has_record || adopts_orphans();
  if (stays && is_attending.exchange(true)) return;
  const auto attendance = std::make_shared<Attendance>(name, command, environment);
  Worker worker;
  worker.run([attendance] {
    descriptors::make_private();
    attendance->join();
  });
  worker.post([attendance, stays] { attendance->finish(stays); });
  if (stays) return;
  // With no thread to hold a connection, one is left in the job's table and never touched again.
  if (auto left = std::make_unique<Connection>(); left->open(name))
    static_cast<void>(left.release());
}

}  // namespace memwatch::listener
