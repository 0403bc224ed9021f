#include "comm/completion.h"

#include <isograd/error.h>

#include "job/wait.h"
#include "trace/span.h"

namespace isograd {

void Completion::finish(std::exception_ptr error, int peer) {
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  peer_ = peer;
  done_ = true;
  const auto callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  finished_.notify_all();
  for (const auto& callback : callbacks) {
    callback();
  }
}

void Completion::then(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!done()) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback();
}

void Completion::wait() const {
  settle();
  if (error_) {
    std::rethrow_exception(error_);
  }
  if (on_wait_) {
    const std::scoped_lock lock(mutex_);
    on_wait_();
  }
}

void Completion::wait_on_stream() const {
  if (!is_launched_) {
    wait();
    return;
  }
  const std::scoped_lock lock(mutex_);
  on_wait_();
}

bool Completion::settle(std::optional<Deadline> deadline) const {
  if (done()) {
    return true;
  }
  check_origin(origin_);
  const Span span(Activity::Wait, "wait");
  Wait wait(*job_, Milliseconds::max(), target_);
  std::unique_lock lock(mutex_);
  while (!finished_.wait_for(lock, Wait::kPoll, [&] { return done(); })) {
    if (deadline && deadline->passed()) {
      return false;
    }
    lock.unlock();
    // A caller with a deadline will stop waiting, so it cannot be part of a deadlock.
    deadline ? wait.heed_interrupt() : wait.watch();
    lock.lock();
  }
  return true;
}

void check_origin(const Origin& origin) {
  if (!origin.is_this_process()) {
    throw UsageError(
        "A forked process, such as a data loader's worker, cannot use its parent's group. "
        "Communicate in the parent.");
  }
}

}  // namespace isograd
