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
/// A task that waits for another one gives up its place, so no chain of them can starve the pool.
/// Deeper tasks go first, since others wait for them.
class ThreadPool {
 public:
  /// How many tasks of depth 0 may be under way beyond `permits`, which bounds the threads.
  static constexpr int kWaitingLimit = 256;

  explicit ThreadPool(int permits) : usual_permits_(permits), permits_(permits) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(Queued::Dropped); }

  /// `task` must not throw. After `stop` it runs on the calling thread.
  void post(std::uint32_t depth, std::function<void()> task);
  [[nodiscard]] bool is_idle();
  /// To be called at intervals. Doubles the places while tasks are queued and none has ended since
  /// the last call.
  void grow_if_stalled();

  enum class Queued : std::uint8_t { Dropped, Finished };
  /// Waits for the tasks that are under way, except one that calls this.
  void stop(Queued queued);

  /// Of the task that the calling thread runs for any pool.
  static std::optional<std::uint32_t> depth();
  /// Gives that task's place to another for good. Does nothing outside a task.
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
  /// The last has run most recently, so its caches are warm.
  std::vector<PoolThread*> idle_;
  int permits_held_ = 0;
  int under_way_ = 0;
  bool stopped_ = false;
};

}  // namespace isograd::rpc
