#pragma once

#include <cstdint>

#include "pipeline/schedule_runner.h"
#include "pipeline/topology.h"

namespace isograd {

enum class PipelineCall : std::uint8_t { ForwardBackward, Evaluate, Forward };

struct RowCounts {
  /// In this replica's batch.
  std::int64_t rows = 0;
  /// In the batches of all replicas.
  std::int64_t all_rows = 0;
  /// In the longest of those.
  std::int64_t most_rows = 0;
};

/// Collective over `everyone`, as in `StageDescription`. Throws a `UsageError` on all ranks if any
/// rank's arguments for a call are wrong or unlike the others'.
RowCounts agree_on_call(Communicator& everyone, const PipelineTopology& topology, PipelineCall call,
                        const Workload& workload, double loss_scale, bool compares_batches);

}  // namespace isograd
