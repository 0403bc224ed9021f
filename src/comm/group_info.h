#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "comm/signature.h"
#include "job/deadlock.h"

namespace isograd {

class Job;

/// The ranks of a communicator.
struct GroupInfo {
  Job* job = nullptr;
  /// Names the communicator on all of its ranks.
  std::string id;
  /// Maps a rank of this group to its rank in the job, which is the one that messages show.
  std::vector<int> members;
  int rank = 0;
  Milliseconds timeout{};
  /// Set only for a subgroup within a layered transport, such as the ranks of one host. Its waits
  /// are reported as waits of this parent group, whose calls it carries out.
  std::shared_ptr<const GroupInfo> parent;

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] WaitTarget wait_target(const CollectiveCall& call) const {
    const GroupInfo& info = parent ? *parent : *this;
    return {.call = call.name(), .comm = info.id, .ranks = info.members, .count = call.number};
  }
};

}  // namespace isograd
