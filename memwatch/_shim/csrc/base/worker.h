// A thread for what may hang, such as a write to a disk, so that the job's threads never do.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>

#include "base/threads.h"

namespace memwatch {

// Its thread runs tasks in order, and ends once the Worker is destroyed and no task is left.
class Worker {
 public:
  using Task = std::function<void()>;
  using Clock = std::chrono::steady_clock;
  using Turn = std::function<Clock::duration()>;

  static constexpr std::chrono::seconds kPatience{3}, kNever{3600};

  // `turn` runs between tasks: first after `period`, and then after the time that it has returned.
  // Throws if no thread can be started.
  explicit Worker(Turn turn = [] { return kNever; }, Clock::duration period = kNever) {
    threads::start([queue = queue_, turn, period] { queue->serve(turn, period); });
  }
  Worker(const Worker&) = delete;
  ~Worker() {
    std::lock_guard guard(queue_->mutex);
    queue_->is_closed = true;
    queue_->changed.notify_one();
  }

  // Only memwatch's own threads may wait for the result.
  std::future<void> post(Task task) {
    std::lock_guard guard(queue_->mutex);
    queue_->changed.notify_one();
    return queue_->tasks.emplace_back(std::move(task)).get_future();
  }

  // Returns whether the task was done in time. If not it is done later, so it must own all it uses.
  bool run(Task task) {
    const auto until = deadline();
    const auto done = std::make_shared<threads::Event>();
    // Packaged, so that the event is set even if the task throws.
    const auto work = std::make_shared<std::packaged_task<void()>>(std::move(task));
    post([done, work] {
      (*work)();
      done->set();
    });
    return done->wait_until(until);
  }

  bool is_stuck() const { return deadline() <= Clock::now(); }

 private:
  // Counted from when the thread took up its present work, so that one hang costs one wait.
  Clock::time_point deadline() const {
    std::lock_guard guard(queue_->mutex);
    return queue_->busy_since.value_or(Clock::now()) + kPatience;
  }

  struct Queue {
    std::mutex mutex;  // nothing is called under it
    std::condition_variable changed;
    std::deque<std::packaged_task<void()>> tasks;
    std::optional<Clock::time_point> busy_since;
    bool is_closed = false;

    void serve(const Turn& turn, Clock::duration period) {
      for (auto next_turn = Clock::now() + period;;) {
        std::unique_lock lock(mutex);
        busy_since.reset();
        changed.wait_until(lock, next_turn, [&] { return is_closed || !tasks.empty(); });
        if (is_closed && tasks.empty()) return;
        busy_since = Clock::now();
        if (tasks.empty()) {
          lock.unlock();
          try {
            period = turn();
          } catch (const std::exception&) {
            // The thread must go on, since others wait for its tasks.
          }
          next_turn = Clock::now() + period;
        } else {
          auto task = std::move(tasks.front());
          tasks.pop_front();
          lock.unlock();
          task();
        }
      }
    }
  };
  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

}  // namespace memwatch
