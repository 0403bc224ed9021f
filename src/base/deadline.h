#pragma once

#include <algorithm>
#include <chrono>

namespace isograd {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// The moment at which a wait gives up.
class Deadline {
 public:
  explicit Deadline(Milliseconds limit)
      : limit_(std::min<Milliseconds>(limit, kForever)), end_(Clock::now() + limit_) {}

  [[nodiscard]] bool passed() const { return Clock::now() >= end_; }
  /// At least a millisecond, because LibTorch reads zero as "no limit".
  [[nodiscard]] Milliseconds remaining() const {
    return std::max(std::chrono::ceil<Milliseconds>(end_ - Clock::now()), Milliseconds(1));
  }
  /// The whole limit, for messages.
  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(limit_).count(); }

 private:
  /// Longer limits would overflow the clock.
  static constexpr std::chrono::hours kForever{24 * 365 * 10};

  Milliseconds limit_;
  Clock::time_point end_;
};

}  // namespace isograd
