#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "comm/completion.h"

namespace isograd {

/// Runs a communicator's collectives one at a time, in the order in which they were made: blocking
/// ones on their caller's thread, and the others on a thread of its own. Thread-safe.
class CallQueue {
 public:
  /// Waits for all earlier calls, and then keeps later ones from running while it lives. A blocking
  /// call holds one.
  class Turn {
   public:
    explicit Turn(CallQueue& queue);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    CallQueue& queue_;
  };

  CallQueue() = default;
  CallQueue(const CallQueue&) = delete;
  CallQueue& operator=(const CallQueue&) = delete;
  /// Runs what is still queued.
  ~CallQueue();

  /// Queues `task`, and finishes `completion` when it ends. If a completion's callback calls this,
  /// the queue runs at once, because that callback is on the queue's thread and may go on to wait
  /// for the task.
  void push(std::function<void()> task, CompletionPtr completion);
  /// The call that was queued last, if it has not ended.
  CompletionPtr last_pending();
  [[nodiscard]] bool is_own_thread() const;

 private:
  struct Entry {
    std::function<void()> task;
    CompletionPtr completion;
  };

  void serve();
  /// Runs the queue until it is empty. For the queue's own thread.
  void drain(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;
  std::weak_ptr<Completion> last_;
  bool busy_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace isograd
