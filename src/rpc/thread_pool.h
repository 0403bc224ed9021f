#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace isograd::rpc {

/// Runs tasks on threads that it starts as they are needed. Thread-safe.
///
/// A task needs one of a fixed number of permits to start. It releases its permit before it waits
/// for another task, so a chain of nested calls cannot starve the pool. A task's depth is how
/// deeply its call is nested. Deeper tasks start first, since others wait for them.
class ThreadPool {
 public:
  /// A task of depth 0 does not start while this many more tasks than permits are under way. That
  /// bounds the number of threads.
  static constexpr int kWaitingLimit = 256;

  explicit ThreadPool(int permits) : usual_permits_(permits), permits_(permits) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(Queued::Dropped); }

  /// `task` must not throw. After `stop` it runs on the calling thread.
  void post(std::uint32_t depth, std::function<void()> task);
  [[nodiscard]] bool is_idle();
  /// Call this at intervals. It doubles the permits if tasks are queued and none has ended since
  /// the last call, and otherwise restores their usual number.
  void grow_if_stalled();

  enum class Queued : std::uint8_t { Dropped, Finished };
  /// Waits for the tasks that are under way, except for the calling one. `queued` says what becomes
  /// of those that have not started.
  void stop(Queued queued);

  /// The depth of the task that the calling thread is running for any pool. Nothing outside a task.
  static std::optional<std::uint32_t> depth();
  /// Releases that task's permit, which it never takes back. Does nothing outside a task.
  static void release_permit();

 private:
  struct PoolThread {
    std::thread thread;
    std::condition_variable woken;
    std::function<void()> task;
    std::uint32_t depth = 0;
  };

  void dispatch();
  void work(PoolThread& pooled);

  const int usual_permits_;
  std::mutex mutex_;
  int permits_;
  bool has_progressed_ = false;
  std::condition_variable finished_;
  std::multimap<std::uint32_t, std::function<void()>, std::greater<>> queue_;
  std::list<PoolThread> threads_;
  /// A stack, so that the next task goes to the thread whose caches are warmest.
  std::vector<PoolThread*> idle_;
  int permits_held_ = 0;
  int under_way_ = 0;
  bool stopped_ = false;
};

}  // namespace isograd::rpc
