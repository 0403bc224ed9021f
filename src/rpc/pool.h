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
class Pool {
 public:
  /// How many tasks of depth 0 may be under way beyond `places`, which bounds the threads.
  static constexpr int kWaitingLimit = 256;

  explicit Pool(int places) : usual_places_(places), places_(places) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { stop(Queued::Dropped); }

  /// `task` must not throw. After `stop` it runs on the calling thread.
  void post(std::uint32_t depth, std::function<void()> task);
  [[nodiscard]] bool is_idle();
  /// To be called at intervals. Doubles the places while tasks are queued and none has ended since
  /// the last call.
  void widen_if_stalled();

  enum class Queued : std::uint8_t { Dropped, Run };
  /// Waits for the tasks that are under way, except one that calls this.
  void stop(Queued queued);

  /// Of the task that the calling thread runs for any pool.
  static std::optional<std::uint32_t> depth();
  /// Gives that task's place to another for good. Does nothing outside a task.
  static void step_aside();

 private:
  struct Worker {
    std::thread thread;
    std::condition_variable woken;
    std::function<void()> task;
    std::uint32_t depth = 0;
  };

  void dispatch();
  void work(Worker& worker);

  const int usual_places_;
  std::mutex mutex_;
  int places_;
  bool has_moved_ = false;
  std::condition_variable finished_;
  std::multimap<std::uint32_t, std::function<void()>, std::greater<>> queue_;
  std::list<Worker> workers_;
  /// The last has run most recently, so its caches are warm.
  std::vector<Worker*> idle_;
  int placed_ = 0;
  int under_way_ = 0;
  bool stopped_ = false;
};

}  // namespace isograd::rpc
