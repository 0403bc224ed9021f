#pragma once

#include <isograd/error.h>

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "compat/autograd_threads.h"

namespace isograd {

/// When the gradients of an aborted step are cleared.
enum class Clearing : std::uint8_t {
  Now,
  /// For autograd's own thread: `backward()` may already have returned to code that uses them.
  AtTheNextPass,
};

/// For a failure that is noticed while autograd unwinds.
inline Clearing safe_clearing() {
  return on_autograd_worker() ? Clearing::AtTheNextPass : Clearing::Now;
}

/// Throws the current exception again, in a form that keeps its class on its way through autograd
/// to the caller of `backward()`. Python needs one; in C++ it is null.
using Rethrow = void (*)();

/// Runs `action` in code that autograd has called, and applies `rethrow` to isograd's errors.
template <typename Action>
void in_hook(Rethrow rethrow, Action action) {
  try {
    action();
  } catch (const Error&) {
    if (rethrow != nullptr) {
      rethrow();
    }
    throw;
  }
}

/// Finds out how a call of `backward()` ends, and which participants it has reached. Autograd's
/// final callbacks cannot tell this by themselves: they belong to the innermost of nested tasks,
/// and do not run after an exception. Thread-safe.
class BackwardWatcher : public std::enable_shared_from_this<BackwardWatcher> {
 public:
  virtual ~BackwardWatcher() = default;

  /// On an accelerator `backward()` may throw before autograd's thread has reported the failure.
  /// Outside a pass, this waits until it has, so that the caller's collectives follow the abort's.
  void await_failed_passes();

 protected:
  using ParticipantId = std::uint64_t;

  /// For a hook. Notes that the running pass has reached `participant`.
  void watch_current_pass(ParticipantId participant);
  /// For an abort. The tasks that are running now will report no failure, since it is the same one.
  void forget_running_passes();

  /// The outermost task is about to return. An exception reaches the caller of `backward()`.
  virtual void on_pass_end(const std::set<ParticipantId>& reached) = 0;
  virtual void on_pass_failure(Clearing clearing) noexcept = 0;

 private:
  struct TaskState;

  void end_task(const std::shared_ptr<TaskState>& task);
  void settle(int task);
  void count_deferred(const TaskState& task, int change);

  std::mutex mutex_;
  std::map<int, std::weak_ptr<TaskState>> tasks_;
  /// For each participant, how many nested tasks have ended while their enclosing node still runs.
  std::map<ParticipantId, int> deferred_;
  std::uint64_t aborts_ = 0;
  /// The tasks that have neither ended nor reported a failure, with the threads that they work for.
  std::map<int, std::thread::id> unsettled_;
  std::condition_variable settled_;
};

}  // namespace isograd
