#include "comm/c10d/watchdog.h"

#include <isograd/error.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstdlib>
#include <future>

#include "base/text.h"
#include "base/threads.h"
#include "comm/drain.h"
#include "job/job.h"
#include "job/wait.h"

namespace isograd {

Watchdog::Watchdog(GroupInfo info, BackendPtr backend, const ProcessGroupFactory* factory)
    : info_(std::move(info)), backend_(std::move(backend)), factory_(factory) {
  // Exit handlers run in reverse order. Registering again here stops the watchdog before the
  // device's runtime shuts down.
  static std::once_flag once;
  std::call_once(once, [] { static_cast<void>(std::atexit(AtExit::run_all)); });
  thread_ = start_thread([this] { watch(); });
  at_exit_.emplace([this] { stop(); });
}

Watchdog::~Watchdog() {
  at_exit_.reset();
  stop();
}

void Watchdog::abort() noexcept {
  constexpr Milliseconds kLongestAbort{2000};
  if (aborted_.exchange(true)) {
    return;
  }
  try {
    // The future drops the error of a device that has gone.
    std::packaged_task<void()> task([backend = backend_] { backend->abort(); });
    const std::future<void> end = task.get_future();
    std::thread thread = start_thread(std::move(task));
    end.wait_for(kLongestAbort) == std::future_status::ready ? thread.join() : thread.detach();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no thread to be had.
  }
}

void Watchdog::stop() {
  {
    const std::scoped_lock lock(mutex_);
    closing_.emplace(kDrainLimit);
  }
  changed_.notify_all();
  std::call_once(joined_, [this] { thread_.join(); });
}

void Watchdog::launch(const CollectiveCall& call, Deadline deadline, c10::Stream stream,
                      c10::function_ref<void()> enqueue) {
  const auto pending = std::make_shared<Pending>(Pending{call, deadline});
  std::unique_lock lock(mutex_);
  pending_.push_back(pending);
  lock.unlock();
  enqueue();
  EventPtr end = record_event(stream);
  lock.lock();
  pending->end = std::move(end);
}

void Watchdog::drop_ended_calls() {
  try {
    while (!pending_.empty() && pending_.front()->end && has_ended(*pending_.front()->end)) {
      pending_.pop_front();
    }
  } catch (const c10::Error&) {
    // The device has failed, which its next use reports, or its runtime has gone at exit. The call
    // stays watched in case the error passes.
    if (closing_) {
      pending_.clear();
    }
  }
}

void Watchdog::check(std::unique_lock<std::mutex>& lock) {
  drop_ended_calls();
  if (pending_.empty() && factory_ != nullptr) {
    return;
  }
  const bool overdue = !pending_.empty() &&
                       (pending_.front()->deadline.passed() || (closing_ && closing_->passed()));
  const std::string call =
      pending_.empty() ? "the calls on its device" : pending_.front()->call.name();
  lock.unlock();
  Job& job = *info_.job;
  job.status().check();
  if (const auto missing = peer_watch_.missing(job, info_.members, PeerWatch::Phase::Data)) {
    job.fail_without(*missing, call);
  }
  if (factory_ != nullptr && backend_->getError() != c10d::ErrorType::SUCCESS) {
    fail_in_library(info_, backend_->getBackendName().c_str(), call, info_.members,
                    std::runtime_error("see its log on stderr."), kDeviceNewsDelay);
  }
  if (overdue) {
    job.fail(Fault::Timeout, text("The device of rank ", job.rank(), " did not end ", call,
                                  " in time. If it may take that long, raise ISOGRAD_TIMEOUT."));
  }
  lock.lock();
}

void Watchdog::watch() {
  Wait::mark_background_thread();
  if (factory_ != nullptr) {
    factory_->allow_queries_during_capture();
  }
  try {
    std::unique_lock lock(mutex_);
    do {
      changed_.wait_for(lock, closing_ ? Milliseconds(1) : Wait::kPoll);
      check(lock);
    } while (!closing_ || !pending_.empty());
  } catch (const Error& error) {
    // Warn at once: a thread that waits for the device may read the calls' undefined results before
    // it sees the error.
    warn(text("rank ", info_.job->rank(), " aborts the ", backend_->getBackendName(),
              " calls in flight, whose results are undefined. ", error.what()));
    abort();
  } catch (const std::exception& error) {
    info_.job->give_up(Fault::Peer, text("Rank ", info_.job->rank(),
                                         " can no longer watch its device: ", error.what()));
    abort();
  }
}

}  // namespace isograd
