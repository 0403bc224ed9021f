#include "gradients/backward.h"

#include <algorithm>
#include <chrono>

#include "compat/autograd.h"
#include "trace/span.h"

namespace isograd {

/// Owned by the final callback of one of autograd's tasks. Autograd destroys that callback without
/// running it if the task throws, so being destroyed before the task has succeeded means failure.
struct BackwardWatcher::TaskState {
  TaskState(std::shared_ptr<BackwardWatcher> owner, int id)
      : watcher(std::move(owner)), id(id), earlier_aborts(watcher->aborts_) {}
  TaskState(const TaskState&) = delete;
  TaskState& operator=(const TaskState&) = delete;
  ~TaskState() {
    std::unique_lock lock(watcher->mutex_);
    watcher->tasks_.erase(id);
    const bool failed = !has_succeeded && earlier_aborts == watcher->aborts_;
    lock.unlock();
    if (failed) {
      watcher->on_pass_failure(safe_clearing());
    }
    watcher->settle(id);
  }

  const std::shared_ptr<BackwardWatcher> watcher;
  const int id;
  const std::uint64_t earlier_aborts;
  std::set<ParticipantId> reached;
  bool has_succeeded = false;
  std::unique_ptr<Span> span = std::make_unique<Span>(Activity::Backward, "backward");
};

void BackwardWatcher::watch_current_pass(ParticipantId participant) {
  const int id = current_task();
  std::shared_ptr<TaskState> task;  // Outlives the lock, which its destructor takes.
  const std::scoped_lock lock(mutex_);
  task = tasks_[id].lock();
  if (!task) {
    tasks_[id] = task = std::make_shared<TaskState>(shared_from_this(), id);
    unsettled_[id] = acting_thread();
    at_end_of_task([task] { task->watcher->end_task(task); });
  }
  task->reached.insert(participant);
}

void BackwardWatcher::settle(int task) {
  const std::scoped_lock lock(mutex_);
  unsettled_.erase(task);
  settled_.notify_all();
}

void BackwardWatcher::await_failed_passes() {
  // Another node may have to finish first. A task that takes longer is one of another thread's.
  constexpr std::chrono::seconds kLongestUnwinding{5};
  const auto is_own = [](const auto& task) { return task.second == std::this_thread::get_id(); };
  std::unique_lock lock(mutex_);
  if (current_task() == kNoTask && !settled_.wait_for(lock, kLongestUnwinding, [&] {
        return std::ranges::none_of(unsettled_, is_own);
      })) {
    std::erase_if(unsettled_, is_own);
  }
}

void BackwardWatcher::forget_running_passes() {
  const std::scoped_lock lock(mutex_);
  ++aborts_;
  deferred_.clear();
}

void BackwardWatcher::count_deferred(const TaskState& task, int change) {
  const std::scoped_lock lock(mutex_);
  for (const ParticipantId participant : task.reached) {
    deferred_[participant] += task.earlier_aborts == aborts_ ? change : 0;
  }
  std::erase_if(deferred_, [](const auto& entry) { return entry.second == 0; });
}

void BackwardWatcher::end_task(const std::shared_ptr<TaskState>& task) {
  const std::unique_ptr<Span> span = std::move(task->span);
  settle(task->id);
  const auto continue_in_enclosing_task = [this, task] {
    task->has_succeeded = true;
    count_deferred(*task, -1);
    for (const ParticipantId participant : task->reached) {
      watch_current_pass(participant);
    }
  };
  if (defer_to_enclosing_task(continue_in_enclosing_task)) {
    count_deferred(*task, 1);
    return;
  }
  task->has_succeeded = true;
  std::unique_lock lock(mutex_);
  // A node threw after its nested task had ended, and its graph still keeps that task's state.
  const bool follows_unseen_failure = std::ranges::any_of(
      task->reached, [&](ParticipantId participant) { return deferred_.contains(participant); });
  lock.unlock();
  if (follows_unseen_failure) {
    on_pass_failure(Clearing::Now);
    throw StepAbortedError(
        "An earlier backward pass threw before it had ended. Gradients are cleared on every rank; "
        "start the step again.");
  }
  on_pass_end(task->reached);
}

}  // namespace isograd
