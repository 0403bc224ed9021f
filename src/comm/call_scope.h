#pragma once

#include <cstdint>

#include "comm/operation.h"

namespace isograd {

class DeviceRouter;
class PiecewiseTransport;

/// Given to a task that a communicator runs. The collectives that the task performs through it
/// count as one call, and no other call comes between them. Valid until the task returns.
class CallScope {
 public:
  CallScope(DeviceRouter& router, const CollectiveCall& call)
      : router_(router), number_(call.number), purpose_(call.purpose) {}

  [[nodiscard]] const GroupInfo& info() const;
  /// Collective. Returns when the result can be used on the current stream.
  void perform(const Operation& operation) const;

  /// The host's transport, if it can send scattered memory without packing it, and otherwise null.
  [[nodiscard]] PiecewiseTransport* piecewise() const;
  /// What to pass to that transport for `operation`.
  [[nodiscard]] CollectiveCall call(const Operation& operation) const {
    return {operation.signature, number_, purpose_};
  }

 private:
  DeviceRouter& router_;
  std::uint64_t number_;
  const char* purpose_;
};

}  // namespace isograd
