#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "rpc/frame.h"

namespace isograd::rpc {

/// The calls that this worker has made and that still await an answer. Thread-safe.
class PendingCalls {
 public:
  /// Limits on this worker's unanswered calls to one callee: their number, and their total bytes.
  static constexpr std::size_t kCountLimit = 1024;
  static constexpr std::uint64_t kByteLimit = std::uint64_t{1} << 30;

  /// Called exactly once, with either the answer or an error, and with no lock held. It must not
  /// block.
  using OnDone = std::function<void(std::shared_ptr<Frame> answer, std::exception_ptr error)>;

  struct PendingCall {
    int to = 0;
    /// The call's name in error messages.
    std::string what;
    std::uint64_t bytes = 0;
    Deadline deadline;
    OnDone on_done;
  };

  /// `labels` are the workers' names in error messages.
  explicit PendingCalls(std::vector<std::string> labels);

  /// Blocks while the callee is at one of the limits, and throws a `TimeoutError` at the call's
  /// deadline. `backlog` returns the bytes that are still queued for sending to the callee.
  void await_capacity(const PendingCall& call, const std::function<std::size_t()>& backlog);
  /// Adds a call and returns its number. If the callee is lost, it fails the call and returns zero.
  std::uint64_t open(PendingCall call);
  /// Ends the call `id` with `frame` as its answer. Returns false if that call had already ended.
  bool answer(int from, std::uint64_t id, const std::shared_ptr<Frame>& frame);
  /// Fails the calls whose deadline has passed.
  void expire();
  /// Fails the pending and all later calls to `worker`. In the error, `cause` follows the worker's
  /// label, as in "has died or shut down".
  void lose(int worker, const std::string& cause);

  [[nodiscard]] bool is_lost(int worker);
  [[nodiscard]] bool is_empty();
  /// Grows by one when a call is made, and again when it ends.
  [[nodiscard]] std::uint64_t activity() const { return activity_; }

 private:
  struct Callee {
    std::string label;
    std::map<std::uint64_t, PendingCall> pending;
    std::uint64_t bytes = 0;
    /// Why the worker was lost. Empty while it is not.
    std::string loss;
  };

  /// Removes a pending call. The caller must hold the lock.
  PendingCall take(Callee& callee, std::uint64_t id);
  [[nodiscard]] std::exception_ptr loss_of(const PendingCall& call) const;
  [[nodiscard]] std::exception_ptr lateness_of(const PendingCall& call) const;

  std::mutex mutex_;
  std::condition_variable capacity_freed_;
  std::vector<Callee> callees_;
  std::uint64_t last_id_ = 0;
  std::atomic<std::uint64_t> activity_{0};
};

}  // namespace isograd::rpc
