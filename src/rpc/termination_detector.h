#pragma once

#include <map>
#include <mutex>

#include "base/deadline.h"
#include "rpc/message.h"

namespace isograd::rpc {

class Agent;

/// Finds the moment at which all workers are shutting down and no call is left. Thread-safe.
///
/// In each round every living worker waits until it is idle, and tells the lowest of them whether
/// it has made or ended a call since the last round. If none has, they were all idle at one time.
class TerminationDetector {
 public:
  explicit TerminationDetector(Agent& agent);

  /// Blocks. Throws a `TimeoutError` if that moment does not come in time.
  void await(Milliseconds timeout);
  /// Ends the round if no living worker is missing from it.
  void end_round_if_complete();

 private:
  [[nodiscard]] int collector() const;

  Agent& agent_;
  std::mutex mutex_;
  /// For the leader: the answers that it owes, and whether any of those workers was active.
  std::map<int, FuturePtr> round_;
  bool was_active_ = false;
};

}  // namespace isograd::rpc
