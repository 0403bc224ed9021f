#pragma once

#include <sys/types.h>

#include <functional>
#include <set>
#include <vector>

namespace isograd::cli {

/// The children that this process starts from now on, and all of their descendants. This process
/// adopts the orphans among them, so none escapes by `setsid` or by forking twice.
class ProcessTree {
 public:
  ProcessTree();
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  /// Sends SIGKILL to what is left.
  ~ProcessTree();

  /// The tree's processes, including those that have ended but are not yet reaped. So an empty
  /// result is final.
  [[nodiscard]] std::vector<pid_t> members() const;
  /// Of `roots` and their descendants, those that are `chosen` and have no ancestor that is.
  [[nodiscard]] static std::vector<pid_t> topmost(std::vector<pid_t> roots,
                                                  const std::function<bool(pid_t)>& chosen);
  /// The same among the members.
  [[nodiscard]] std::vector<pid_t> topmost(const std::function<bool(pid_t)>& chosen) const;
  /// Signals every member. A process that is forked meanwhile may be missed.
  void send(int signal) const;

 private:
  /// Children that existed before the tree, and are not part of it. A shell leaves one for `isograd
  /// run … > >(tee log)`.
  std::set<pid_t> outsiders_;
};

}  // namespace isograd::cli
