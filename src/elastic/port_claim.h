#pragma once

#include <cstdint>
#include <optional>

#include "base/hidden_socket.h"

namespace isograd::elastic {

/// Tells the other processes of the host that an elastic job has a rank here and uses a port, also
/// while no store answers at it. Any number of processes may claim the same port.
///
/// A claim is the name of an abstract Unix socket. Like the port, that belongs to the network
/// namespace and not to a user or a file system, and it ends with the process.
class PortClaim {
 public:
  explicit PortClaim(std::uint16_t port);
  static bool exists(std::uint16_t port);

  /// One process at a time has the turn to serve the store.
  [[nodiscard]] bool try_take_turn();
  void end_turn() { turn_.reset(); }

 private:
  std::uint16_t port_;
  HiddenSocket claim_;
  std::optional<HiddenSocket> turn_;
};

}  // namespace isograd::elastic
