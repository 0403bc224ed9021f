#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <span>
#include <string>

#include "comm/group_info.h"

namespace isograd {

inline constexpr int kAnyRank = -1;
/// Tags from this one up are reserved for the transports.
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

inline const char* name_of(Transfer::Direction direction) {
  return direction == Transfer::Direction::Send ? "send" : "recv";
}

}  // namespace isograd
