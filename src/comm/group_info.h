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
  /// Each rank's rank in the job, by which messages name it.
  std::vector<int> members;
  int rank = 0;
  Milliseconds timeout{};
  /// Null unless these are the ranks of one layer of a communicator, whose calls are that one's.
  std::shared_ptr<const GroupInfo> parent;

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] WaitTarget wait_target(const CollectiveCall& call) const {
    const GroupInfo& info = parent ? *parent : *this;
    return {.call = call.name(), .comm = info.id, .ranks = info.members, .count = call.number};
  }
};

}  // namespace isograd
