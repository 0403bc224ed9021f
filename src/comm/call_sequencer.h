#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <utility>

#include "comm/call_queue.h"
#include "comm/group_info.h"
#include "trace/span.h"

namespace isograd {

class CallCounters;

/// Numbers a communicator's collective calls, and runs them one at a time in that order. A task
/// that throws fails the job, since the ranks may then be at different points. Thread-safe.
class CallSequencer {
 public:
  CallSequencer(std::shared_ptr<Job> job, std::shared_ptr<const GroupInfo> info,
                CallCounters& counters);

  /// Gives a call the next number. The caller must go on to `run` or `start` it. Throws a
  /// `UsageError` in a forked child.
  CollectiveCall next(const char* purpose, const Signature& signature = {});

  /// Runs `task` on this thread, after all earlier calls.
  void run(const CollectiveCall& call, c10::function_ref<void()> task);

  /// Queues `task` for the sequencer's own thread.
  template <typename Task>
  CompletionPtr start(const CollectiveCall& call, Task task) {
    CompletionPtr completion = completion_for(call);
    // The call gets one span here, where torch's profiler listens, and one where it runs.
    const Span queueing(Activity::Call, call.title(), call.number);
    queue_.push(
        [this, call, task = std::move(task)] {
          const Span running(Activity::Call, call.title(), call.number);
          execute(task);
        },
        completion);
    return completion;
  }

  /// Runs `task` at once, without waiting for earlier calls. If the job has failed, or `task` makes
  /// it fail, this throws the job's failure.
  void execute(c10::function_ref<void()> task);

  /// The call that was started last, or null if it has ended.
  CompletionPtr last_pending() { return queue_.last_pending(); }

 private:
  [[nodiscard]] CompletionPtr completion_for(const CollectiveCall& call) const;

  const Origin origin_;
  const std::shared_ptr<Job> job_;
  /// Shared with completions, which may outlive the communicator.
  const std::shared_ptr<const GroupInfo> info_;
  CallCounters& counters_;
  /// Last, because its thread uses the other members.
  CallQueue queue_;
};

}  // namespace isograd
