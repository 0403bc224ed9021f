#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <span>
#include <string>

#include "comm/transfer.h"

namespace isograd {

/// Carries a communicator's sends and receives, independently of its collectives. Thread-safe.
class P2PTransport {
 public:
  /// Fails the transfers that are still pending.
  virtual ~P2PTransport() = default;

  /// Whether a send can end before its receive has started.
  [[nodiscard]] virtual bool buffers() const = 0;

  /// Never blocks.
  virtual void start(Transfer transfer) = 0;
  /// As `start`, for a caller that will wait for the transfer. The transport may use the calling
  /// thread to move the data until the transfer has finished. While it does and nothing moves, it
  /// calls `while_idle` periodically.
  virtual void drive(Transfer transfer, const std::function<void()>& while_idle) = 0;
};

/// What precedes a message's data.
struct MessageHeader {
  std::int64_t count = 0;
  std::int32_t tag = 0;
  std::int32_t dtype = 0;

  static MessageHeader of(const Transfer& transfer);
  /// Fails the job unless `receive` fits this message from the communicator's rank `sender`.
  void check(const Transfer& receive, int sender, const GroupInfo& info) const;
};

/// Fails the job because `transfer` has reached its deadline.
[[noreturn]] void fail_overdue(const GroupInfo& info, const Transfer& transfer);

}  // namespace isograd
