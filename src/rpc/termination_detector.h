#pragma once

// A graceful shutdown must wait until no call is left anywhere, although an idle worker can be made
// busy again by another's call. The workers find that moment in rounds:
// 1. Each worker waits until it is idle: it runs no function and awaits no answer.
// 2. It reports to the collector, which is the lowest living worker, whether it has made or ended
//    any call since its last report. A first report always says that it has.
// 3. The collector answers once every living worker has reported.
// 4. If none was active, all were idle at one moment and nothing can wake them, so they stop.
//    Otherwise they start another round.
//
// If the collector dies, the workers report to the next one.

#include <map>
#include <mutex>

#include "base/deadline.h"
#include "rpc/message.h"

namespace isograd::rpc {

class Agent;

/// One worker's part in that protocol. Thread-safe.
class TerminationDetector {
 public:
  explicit TerminationDetector(Agent& agent);

  /// Blocks until all living workers have called this and no call is left. Throws a `TimeoutError`
  /// if that takes too long.
  void await(Milliseconds timeout);
  /// Answers the round's reports if every living worker has sent one. Call it when a worker is
  /// lost.
  void end_round_if_complete();

 private:
  [[nodiscard]] int collector() const;

  Agent& agent_;
  std::mutex mutex_;
  /// On the collector: the unanswered reports by worker, and whether any of them told of activity.
  std::map<int, FuturePtr> round_;
  bool was_active_ = false;
};

}  // namespace isograd::rpc
