#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "base/descriptor.h"

namespace isograd::elastic {

/// Tells this user's other processes on the host that an elastic job has a rank here and uses a
/// port, also while no store answers at it.
///
/// The claims are POSIX record locks. They end with the process, forked children do not inherit
/// them, and closing one `PortClaim` ends all of a process's. So a process has one at a time.
class PortClaim {
 public:
  /// Claims nothing yet. If the user has no private folder, this sees no other process.
  explicit PortClaim(std::uint16_t port);

  /// Any number of processes may hold the claim.
  void hold() const;
  /// One of the other processes that hold it.
  [[nodiscard]] std::optional<pid_t> other_holder() const;

  /// Of those, one at a time has the turn to serve the store.
  [[nodiscard]] bool try_take_turn() const;
  void end_turn() const;

 private:
  Descriptor file_;
  /// The byte of the claim. The next one stands for the turn.
  off_t offset_;
};

}  // namespace isograd::elastic
