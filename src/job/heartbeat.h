#pragma once

#include <map>
#include <span>
#include <vector>

#include "base/deadline.h"

namespace isograd {

/// Notices the ranks that have fallen silent.
///
/// It counts beats and reads no clock, so a process that was itself stopped blames nobody for it.
class Heartbeat {
 public:
  /// A rank is given up after `limit`.
  explicit Heartbeat(Milliseconds limit);

  /// Between two beats.
  [[nodiscard]] Milliseconds period() const { return period_; }
  /// 10 s, or half of a shorter limit.
  [[nodiscard]] Milliseconds warning_time() const { return warning_time_; }
  [[nodiscard]] Milliseconds limit() const { return limit_; }

  void hear(int rank) { silences_.erase(rank); }

  /// The ranks whose silence has just reached each of the two times.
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
