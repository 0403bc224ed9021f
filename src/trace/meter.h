#pragma once

// This process's running totals of steps, waiting and traffic. They are kept with or without a
// trace. All functions are thread-safe.

#include <cstdint>

#include "base/deadline.h"

namespace isograd::trace {

/// What a rank did in some consecutive steps.
struct StepTotals {
  std::int64_t steps = 0;
  double seconds = 0;
  double waited = 0;
  std::int64_t bytes_sent = 0;

  [[nodiscard]] double waiting_share() const { return seconds > 0 ? waited / seconds : 0; }
};

/// The totals at the end of a step.
struct MeterReading {
  Clock::time_point time;
  std::int64_t steps = 0;
  Clock::duration waited{};
  std::int64_t bytes_sent = 0;

  [[nodiscard]] StepTotals since(const MeterReading& earlier) const;
};

void count_wait(Clock::duration time);
void count_sent(std::int64_t bytes);

/// For each forward and backward pass. The first after `end_step` begins a new step.
void begin_step();
/// For each commit. Several with no `begin_step` between them end the same step.
void end_step();
/// The number of the step that began last, from 0. So an update belongs to the step before it.
std::int64_t current_step();
std::int64_t steps_ended();

/// The steps that have ended since the last call. The process's first is left out, as start-up.
StepTotals take_new_steps();

}  // namespace isograd::trace
