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

/// The calls that this worker has made and that have not ended. Thread-safe.
class PendingCalls {
 public:
  /// How many calls, and how many of their bytes, one worker may have to answer at a time.
  static constexpr std::size_t kCountLimit = 1024;
  static constexpr std::uint64_t kByteLimit = std::uint64_t{1} << 30;

  /// Gets either the answer or the error, once, with no lock held. It must not block.
  using OnDone = std::function<void(std::shared_ptr<Frame> answer, std::exception_ptr error)>;

  struct PendingCall {
    int to = 0;
    /// For messages.
    std::string what;
    std::uint64_t bytes = 0;
    Deadline deadline;
    OnDone on_done;
  };

  /// `labels` are how messages name each worker.
  explicit PendingCalls(std::vector<std::string> labels);

  /// Blocks while the callee is at a limit. `backlog` gives the bytes that have yet to leave for
  /// it.
  void await_capacity(const PendingCall& call, const std::function<std::size_t()>& backlog);
  /// Returns the call's number, or zero if it has been settled with an error already.
  std::uint64_t open(PendingCall call);
  /// Returns false if that call has ended.
  bool answer(int from, std::uint64_t id, const std::shared_ptr<Frame>& frame);
  /// Ends the calls whose time is up.
  void expire();
  /// Ends the pending and all later calls to `worker`. `cause` follows its label in a sentence.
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
    /// Empty until it is lost.
    std::string loss;
  };

  /// Needs the lock.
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
