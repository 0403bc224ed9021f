#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "comm/signature.h"
#include "job/deadlock.h"

namespace isograd {

class Job;

/// A time-out that can be changed. Its copies share the value. Thread-safe.
class SharedTimeout {
 public:
  explicit SharedTimeout(Milliseconds value = {})
      : value_(std::make_shared<std::atomic<Milliseconds>>(value)) {}

  [[nodiscard]] Milliseconds get() const { return *value_; }
  /// Applies to the waits that begin afterwards.
  void set(Milliseconds value) const { *value_ = value; }

 private:
  std::shared_ptr<std::atomic<Milliseconds>> value_;
};

/// The ranks of a communicator.
struct GroupInfo {
  Job* job = nullptr;
  /// Names the communicator on all of its ranks.
  std::string id;
  /// Maps a rank of this group to its rank in the job, which is the one that messages show.
  std::vector<int> members;
  int rank = 0;
  SharedTimeout timeout;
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
