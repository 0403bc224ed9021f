#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace isograd {

/// How many calls a rank has started on one communicator.
struct Progress {
  std::uint64_t collectives = 0;
  /// By the other rank's rank in the job. A receive from any rank counts for each.
  std::map<int, std::uint64_t> sends;
  std::map<int, std::uint64_t> receives;
};

/// Which of the counts in `Progress` a wait depends on. Sends and receives are the other rank's, to
/// and from the waiting rank.
enum class Counted : std::uint8_t { Collectives, Sends, Receives };

/// What must happen before a call can end: `ranks` must have started `count` calls on `comm`.
struct WaitTarget {
  /// The call, as messages name it.
  std::string call;
  std::string comm;
  /// Ranks of the job.
  std::vector<int> ranks;
  Counted counted = Counted::Collectives;
  std::uint64_t count = 0;
};

/// Whether a rank has yet to start the call that `waiter` is waiting for. `progress` is that
/// rank's, on the target's communicator.
bool is_behind(const Progress& progress, int waiter, const WaitTarget& target);

/// A snapshot of a blocked thread.
struct BlockedThread {
  WaitTarget target;
  /// By communicator id. Holds only the communicators that this thread was the last to use, since
  /// another thread could still make calls on the others.
  std::map<std::string, Progress> progress;
};

/// Describes a cycle of ranks that wait for each other, if one can be reached from `start`.
///
/// The snapshots need not be simultaneous: a rank cannot leave its call before the next rank of the
/// cycle has left its own, so a cycle among old snapshots still stands.
std::optional<std::string> find_deadlock(const std::map<int, BlockedThread>& blocked, int start);

}  // namespace isograd
