#include "comm/call_queue.h"

#include "base/threads.h"
#include "job/wait.h"

namespace isograd {
namespace {

thread_local const CallQueue* served_queue = nullptr;

}  // namespace

CallQueue::Turn::Turn(CallQueue& queue) : queue_(queue) {
  std::unique_lock lock(queue.mutex_);
  while (queue.busy_ || !queue.entries_.empty()) {
    const CompletionPtr last = queue.last_.lock();
    if (queue.is_own_thread()) {
      queue.drain(lock);
    }
    if (last && !last->done()) {
      lock.unlock();
      last->settle();  // Unlike the wait below, this one takes part in deadlock detection.
      lock.lock();
    } else if (queue.busy_ || !queue.entries_.empty()) {
      queue.changed_.wait(lock);
    }
  }
  queue.busy_ = true;
}

CallQueue::Turn::~Turn() {
  const std::scoped_lock lock(queue_.mutex_);
  queue_.busy_ = false;
  queue_.changed_.notify_all();
}

CallQueue::~CallQueue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void CallQueue::push(std::function<void()> task, CompletionPtr completion) {
  std::unique_lock lock(mutex_);
  last_ = completion;
  entries_.push_back({std::move(task), std::move(completion)});
  if (is_own_thread()) {
    drain(lock);
    return;
  }
  if (!thread_.joinable()) {
    thread_ = start_thread([this] { serve(); });
  }
  lock.unlock();
  changed_.notify_all();
}

CompletionPtr CallQueue::last_pending() {
  const std::scoped_lock lock(mutex_);
  const CompletionPtr last = last_.lock();
  return last && !last->done() ? last : nullptr;
}

bool CallQueue::is_own_thread() const {
  return served_queue == this;
}

void CallQueue::serve() {
  served_queue = this;
  Wait::mark_background_thread();
  std::unique_lock lock(mutex_);
  while (!closing_ || !entries_.empty()) {
    changed_.wait(lock, [&] { return closing_ || !entries_.empty(); });
    drain(lock);
  }
}

void CallQueue::drain(std::unique_lock<std::mutex>& lock) {
  while (!entries_.empty()) {
    changed_.wait(lock, [&] { return !busy_; });
    busy_ = true;
    Entry entry = std::move(entries_.front());
    entries_.pop_front();
    lock.unlock();

    std::exception_ptr error;
    try {
      entry.task();
    } catch (...) {
      error = std::current_exception();
    }
    // Before the completion is finished, the task must have released its tensors, and the queue
    // must be free for a callback's own calls.
    entry.task = nullptr;
    lock.lock();
    busy_ = false;
    lock.unlock();
    changed_.notify_all();
    std::exchange(entry.completion, nullptr)->finish(std::move(error));
    lock.lock();
  }
}

}  // namespace isograd
