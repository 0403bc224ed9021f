#pragma once

// Two questions for a training loop to ask after a step. Once a rank has run out of batches and is
// in `join`, they make no call on the others, and have nothing to report until all have joined.

#include <isograd/group.h>

#include <cstdint>

namespace isograd {

/// Collective. True on all ranks in the same call, once any of them has had SIGTERM or SIGUSR1. The
/// first call installs the handlers, so that these signals no longer end the process.
bool should_stop(const Group& group);

/// Means over some steps and all ranks. All are zero if there were no steps.
struct StepMetrics {
  std::int64_t steps = 0;
  double step_seconds = 0;
  /// The share of the time, from 0 to 1, in which a rank was blocked on others or on a transfer.
  double waiting_share = 0;
  /// The rank of the group that waited least, because the others waited for it.
  int slowest_rank = 0;
  /// The size of the tensors that a rank gave to collectives and sends in one step.
  double bytes_sent = 0;
};

/// Collective. Describes the steps that have ended since the last call, alike on all ranks. The
/// process's first step is left out, as start-up.
StepMetrics step_metrics(const Group& group);

}  // namespace isograd
