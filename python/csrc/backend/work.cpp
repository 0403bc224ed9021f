#include "backend/work.h"

#include <isograd/error.h>

#include "base/text.h"
#include "compat/profiler.h"
#include "interpreter.h"
#include "job/job.h"

namespace isograd::python {

ProfilerEvent begin_event(std::string_view call, at::TensorList inputs) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks || profiler_keeps_a_stack()) {
    return nullptr;
  }
  auto event = std::make_unique<at::RecordFunction>(*std::move(callbacks));
  mark_asynchronous(*event);
  // Gloo gives a coalesced call the name of the plain one.
  const std::string name = text("isograd:", call.substr(0, call.find("_coalesced")));
  const std::vector<c10::IValue> arguments(inputs.begin(), inputs.end());
  event->before(name.c_str(), &arguments);
  return event;
}

BackendWork::BackendWork(c10d::OpType type, std::vector<at::Tensor> results,
                         CompletionPtr completion)
    : Work(/*rank=*/-1, type), results_(std::move(results)), completion_(std::move(completion)) {}

void BackendWork::limit(std::shared_ptr<Job> job, Deadline deadline) {
  job_ = std::move(job);
  deadline_ = deadline;
}

void BackendWork::end_with(std::function<void()> action) {
  future_after(std::move(action));
}

bool BackendWork::isCompleted() {
  const FuturePtr future = future_if_any();
  return future ? future->completed() : !completion_ || completion_->done();
}

bool BackendWork::isSuccess() const {
  return !exception();
}

std::exception_ptr BackendWork::exception() const {
  return completion_ && completion_->done() ? completion_->error() : nullptr;
}

int BackendWork::sourceRank() const {
  if (!completion_ || !completion_->done() || completion_->peer() < 0) {
    throw UsageError("Only a receive that has ended has a source rank. Call wait() first.");
  }
  return completion_->peer();
}

std::vector<at::Tensor> BackendWork::result() {
  if (!isCompleted()) {
    throw UsageError("The call has no result yet. Call wait() first.");
  }
  if (const auto error = exception()) {
    std::rethrow_exception(error);
  }
  return results_;
}

bool BackendWork::wait(std::chrono::milliseconds timeout) {
  if (!completion_) {
    return true;
  }
  const bool may_give_up = timeout > kNoTimeout && (!deadline_ || timeout < deadline_->remaining());
  if (may_give_up && !completion_->settle(Deadline(timeout))) {
    throw TimeoutError(text(completion_->wait_target().call, " has not ended after ",
                            timeout.count(),
                            " ms. It is still pending, and can be waited for again."));
  }
  if (deadline_ && !completion_->settle(deadline_)) {
    job_->fail(Fault::Timeout,
               text(completion_->wait_target().call, " timed out on rank ", job_->rank(), " after ",
                    deadline_->seconds(), " s. Raise the timeout that was passed to the call."));
  }
  completion_->wait();
  if (const FuturePtr future = future_if_any(); future && !is_exiting()) {
    future->waitAndThrow();
  }
  std::unique_lock lock(mutex_);
  const ProfilerEvent ending = std::move(event_);
  // The profiler's callbacks may need the GIL.
  lock.unlock();
  return true;
}

BackendWork::FuturePtr BackendWork::getFuture() {
  return future_after(nullptr);
}

BackendWork::FuturePtr BackendWork::future_after(std::function<void()> action) {
  std::unique_lock lock(mutex_);
  if (future_) {
    return future_;
  }
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future_ = future;
  lock.unlock();

  auto complete = [future, results = results_, completion = completion_,
                   action = std::move(action)] {
    try {
      if (completion) {
        completion->wait();
      }
      if (action) {
        action();
      }
    } catch (...) {
      future->setError(std::current_exception());
      return;
    }
    future->markCompleted(c10::IValue(results));
  };
  if (!completion_ || completion_->done() || is_exiting()) {
    complete();
  } else {
    completion_->then(unless_exiting(std::move(complete)));
  }
  return future;
}

BackendWork::FuturePtr BackendWork::future_if_any() const {
  const std::scoped_lock lock(mutex_);
  return future_;
}

}  // namespace isograd::python
