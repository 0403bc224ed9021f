#pragma once

#include <isograd/pipeline.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// Which rank runs which parts of a model. The replicas of a stage are neighbours, because they
/// exchange the most.
struct PipelineTopology {
  /// Local. Throws a `UsageError` for options that are wrong or do not fit the ranks.
  PipelineTopology(std::shared_ptr<Communicator> comm, const PipelineOptions& options);

  [[nodiscard]] int virtual_stages() const { return stages * chunks; }
  [[nodiscard]] int stage_of(int virtual_stage) const { return virtual_stage % stages; }
  /// The rank that runs `virtual_stage` for this replica.
  [[nodiscard]] int rank_of(int virtual_stage) const {
    return (stage_of(virtual_stage) * replicas) + replica;
  }

  /// The part of each layer: by `balance` if it is not empty, and otherwise by `weights`.
  [[nodiscard]] std::vector<int> assign(std::span<const std::int64_t> weights,
                                        std::vector<int> balance) const;

  std::shared_ptr<Communicator> world;
  int stages;
  int chunks;
  int replicas = 1;
  int stage = 0;
  int replica = 0;
};

}  // namespace isograd
