#include "device/simulated/scheduler.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/threads.h"

namespace isograd::testing::simulated {
namespace {

/// How long a held stream stays held. A real device would go on by itself, so a host that waits for
/// another rank must not stop it for good.
constexpr std::chrono::seconds kLongestHold{20};

std::atomic<int> waits{0};

/// A kernel or a wait for another stream. With neither, it holds the stream back.
struct Task {
  std::function<void()> kernel;
  std::optional<Point> awaited;
};

struct Queue {
  /// The running task stays in front.
  std::deque<Task> tasks;
  std::uint64_t ended = 0;
  bool has_thread = false;
};

struct Scheduler {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Queue> queues{1};
  std::vector<Point> awaited_by_host;

  [[nodiscard]] bool passed(Point point) const { return queues[point.stream].ended >= point.tasks; }

  [[nodiscard]] bool can_go_on(const Queue& queue) const {
    if (queue.tasks.empty()) {
      return false;
    }
    const Task& task = queue.tasks.front();
    return task.kernel || (task.awaited && passed(*task.awaited));
  }

  [[nodiscard]] bool is_stuck() const {
    return std::ranges::any_of(awaited_by_host, [&](Point point) { return !passed(point); }) &&
           std::ranges::none_of(queues, [&](const Queue& queue) { return can_go_on(queue); });
  }

  [[noreturn]] void serve(c10::StreamId stream) {
    std::unique_lock lock(mutex);
    Queue& queue = queues[stream];
    while (true) {
      changed.wait(lock, [&] { return !queue.tasks.empty(); });
      const Task& task = queue.tasks.front();
      if (task.kernel) {
        lock.unlock();
        task.kernel();
        lock.lock();
      } else if (task.awaited) {
        changed.wait(lock, [&] { return passed(*task.awaited); });
      } else {
        changed.wait_for(lock, kLongestHold, [&] { return is_stuck(); });
      }
      std::optional<Task> ended = std::move(queue.tasks.front());
      queue.tasks.pop_front();
      ++queue.ended;
      changed.notify_all();
      lock.unlock();
      ended.reset();
      lock.lock();
    }
  }

  /// Threads start late, because tests fork their ranks.
  void push(c10::StreamId stream, Task task) {
    const std::scoped_lock lock(mutex);
    queues[stream].tasks.push_back(std::move(task));
    if (!std::exchange(queues[stream].has_thread, true)) {
      start_thread([this, stream] { serve(stream); }).detach();
    }
    changed.notify_all();
  }
};

/// Never destroyed, as its threads never end.
Scheduler& scheduler() {
  static auto* const instance = new Scheduler;
  return *instance;
}

}  // namespace

c10::StreamId new_stream() {
  const std::scoped_lock lock(scheduler().mutex);
  scheduler().queues.emplace_back();
  return std::ssize(scheduler().queues) - 1;
}

c10::StreamId& current_stream() {
  thread_local c10::StreamId stream = 0;
  return stream;
}

void enqueue(c10::StreamId stream, std::function<void()> kernel) {
  scheduler().push(stream, {.kernel = std::move(kernel)});
}

void enqueue_wait(c10::StreamId stream, Point point) {
  scheduler().push(stream, {.awaited = point});
}

void enqueue_hold(c10::StreamId stream) {
  scheduler().push(stream, {});
}

Point end_of(c10::StreamId stream) {
  const std::scoped_lock lock(scheduler().mutex);
  const Queue& queue = scheduler().queues[stream];
  return {stream, queue.ended + queue.tasks.size()};
}

bool has_passed(Point point) {
  const std::scoped_lock lock(scheduler().mutex);
  return scheduler().passed(point);
}

int host_waits() {
  return waits;
}

void host_wait(Point point) {
  ++waits;
  Scheduler& all = scheduler();
  std::unique_lock lock(all.mutex);
  all.awaited_by_host.push_back(point);
  all.changed.notify_all();
  all.changed.wait(lock, [&] { return all.passed(point); });
  std::erase_if(all.awaited_by_host, [&](Point other) { return all.passed(other); });
}

void host_wait_for_all() {
  std::unique_lock lock(scheduler().mutex);
  const auto streams = std::ssize(scheduler().queues);
  lock.unlock();
  for (c10::StreamId stream = 0; stream < streams; ++stream) {
    host_wait(end_of(stream));
  }
}

}  // namespace isograd::testing::simulated
