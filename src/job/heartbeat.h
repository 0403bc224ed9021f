#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/deadline.h"

namespace isograd {

/// Notices the ranks that have fallen silent.
///
/// It measures silence in its own beats and not by a clock. So a process that was itself stopped
/// for a while does not blame the others for that time.
class Heartbeat {
 public:
  /// A rank counts as lost after it has been silent for `limit`.
  explicit Heartbeat(Milliseconds limit);

  /// The time between two calls of `beat`.
  [[nodiscard]] Milliseconds period() const { return period_; }
  /// The silence that gets a warning: 10 s, or half of a shorter limit.
  [[nodiscard]] Milliseconds warning_time() const { return warning_time_; }
  [[nodiscard]] Milliseconds limit() const { return limit_; }

  void hear(int rank) { silences_.erase(rank); }

  /// The ranks whose silence has just reached the warning time, and those whose silence has just
  /// reached the limit.
  struct Findings {
    std::vector<int> quiet;
    std::vector<int> lost;
  };
  Findings beat(std::span<const int> watched);

 private:
  Milliseconds limit_;
  Milliseconds warning_time_;
  Milliseconds period_;
  std::map<int, Milliseconds> silences_;
};

}  // namespace isograd
