#include "job/heartbeat.h"

#include <algorithm>

namespace isograd {

Heartbeat::Heartbeat(Milliseconds limit)
    : limit_(limit),
      warning_time_(std::min<Milliseconds>(std::chrono::seconds(10), limit / 2)),
      period_(std::clamp<Milliseconds>(limit / 10, Milliseconds(1), std::chrono::seconds(1))) {}

Heartbeat::Findings Heartbeat::beat(std::span<const int> watched) {
  Findings findings;
  for (const int rank : watched) {
    // The first beat may come just after a message, so it adds no silence.
    Milliseconds& silence = silences_.try_emplace(rank, -period_).first->second;
    silence += period_;
    const auto has_reached = [&](Milliseconds time) {
      return silence >= time && silence - period_ < time;
    };
    if (has_reached(limit_)) {
      findings.lost.push_back(rank);
    } else if (has_reached(warning_time_)) {
      findings.quiet.push_back(rank);
    }
  }
  return findings;
}

}  // namespace isograd
