#pragma once

#include <cerrno>
#include <optional>

#include "base/descriptor.h"

namespace isograd {

/// Repeats a system call that a signal has interrupted.
template <typename Action>
auto retrying(Action action) {
  auto result = action();
  while (result < 0 && errno == EINTR) {
    result = action();
  }
  return result;
}

/// Whether the process at the other end of a Unix socket runs as this one's user.
bool peer_is_this_user(int socket);

/// Sends one byte, and with it `file` unless that is negative. Returns whether it could.
bool send_descriptor(int socket, int file);
/// Receives what `send_descriptor` sent. Empty on an error, and a closed descriptor if the sender
/// had no file.
std::optional<Descriptor> receive_descriptor(int socket);

}  // namespace isograd
