#pragma once

#include "base/descriptor.h"
#include "base/process.h"

namespace isograd {

/// Owns a socket that forked children do not keep open.
class HiddenSocket {
 public:
  /// Takes the result of a call such as `socket`, and throws if that has failed.
  explicit HiddenSocket(int socket) : socket_(checked(socket)), hidden_(socket) {}

  [[nodiscard]] int get() const { return socket_.get(); }

 private:
  static int checked(int socket) {
    if (socket < 0) {
      throw_system_error("make a socket");
    }
    return socket;
  }

  Descriptor socket_;
  HiddenFromChildren hidden_;
};

}  // namespace isograd
