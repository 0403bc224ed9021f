#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <span>
#include <string>

#include "comm/transport.h"

namespace isograd {

inline constexpr int kAnyRank = -1;
/// Tags from here up are a transport's own.
inline constexpr int kTagLimit = 1 << 30;

/// One send or receive.
struct Transfer {
  enum class Direction : std::uint8_t { Send, Receive };

  Direction direction = Direction::Send;
  /// Contiguous and on the CPU.
  at::Tensor data;
  /// A rank of the communicator or, to receive, `kAnyRank`.
  int peer = 0;
  int tag = 0;
  /// Called once, with no lock held, with the other rank and the error, if any.
  std::function<void(int, std::exception_ptr)> finish;

  [[nodiscard]] std::string name(const GroupInfo& info) const;
  /// The ranks of the job that may be at the other end.
  [[nodiscard]] std::span<const int> peers(const GroupInfo& info) const;
};

/// Carries a communicator's sends and receives, independently of its collectives. Thread-safe.
class P2PTransport {
 public:
  /// Fails the transfers that are still pending.
  virtual ~P2PTransport() = default;

  /// Whether a send can end before its receive has started.
  [[nodiscard]] virtual bool buffers() const = 0;

  /// Never blocks.
  virtual void start(Transfer transfer) = 0;
  /// As `start`, for a caller that will wait for the transfer. It may use the calling thread until
  /// the transfer has finished, and then calls `while_idle` now and then.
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
