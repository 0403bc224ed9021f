#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/deadline.h"
#include "base/process.h"
#include "job/deadlock.h"

namespace isograd {

class Job;

/// The future of an asynchronous call. It has no deadline: the code that carries out the call
/// enforces that. Thread-safe.
class Completion {
 public:
  Completion(std::shared_ptr<Job> job, std::function<WaitTarget()> target)
      : job_(std::move(job)), target_(std::move(target)) {}

  /// Wakes the waiters and then runs the callbacks. Called once.
  void finish(std::exception_ptr error, int peer = -1);
  /// Runs `callback` on the thread that finishes the call, or here if that has happened.
  void then(std::function<void()> callback);
  /// Has each `wait` that succeeds run `action`, one at a time. A call on a device uses it to make
  /// the result usable on the waiter's stream. Call it before anything waits.
  void on_wait(std::function<void()> action) { on_wait_ = std::move(action); }
  /// Says that the call is on a device's stream already, so that `done` only means that the ranks'
  /// calls have been found to match.
  void mark_launched() { is_launched_ = true; }

  [[nodiscard]] bool done() const { return done_.load(); }
  /// Blocks until `done`, and throws the call's error.
  void wait() const;
  /// As `wait`, but does not block for a launched call. A mismatch then comes to light later.
  void wait_on_stream() const;
  /// Blocks until `done`, or until the deadline if there is one, and returns `done()`. It does not
  /// throw the call's error.
  bool settle(std::optional<Deadline> deadline = std::nullopt) const;

  [[nodiscard]] WaitTarget wait_target() const { return target_(); }
  /// Null if the call succeeded. This and `peer` are valid only after `done`.
  [[nodiscard]] std::exception_ptr error() const { return error_; }
  /// The other rank of a send or receive.
  [[nodiscard]] int peer() const { return peer_; }

 private:
  const std::shared_ptr<Job> job_;
  const std::function<WaitTarget()> target_;
  const Origin origin_;
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  std::atomic<bool> done_{false};
  std::exception_ptr error_;
  int peer_ = -1;
  std::vector<std::function<void()>> callbacks_;
  std::function<void()> on_wait_;
  bool is_launched_ = false;
};

using CompletionPtr = std::shared_ptr<Completion>;

/// Throws a `UsageError` in a forked child.
void check_origin(const Origin& origin);

}  // namespace isograd
