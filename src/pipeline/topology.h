#pragma once

#include <isograd/pipeline.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// Which rank runs what. The model is cut into `stages * chunks` virtual stages, which go to the
/// stages in turn. The replicas of a stage have consecutive ranks, because they exchange the most
/// data.
struct PipelineTopology {
  /// Local. Throws a `UsageError` for options that are wrong or do not fit the ranks.
  PipelineTopology(std::shared_ptr<Communicator> comm, const PipelineOptions& options);

  [[nodiscard]] int virtual_stages() const { return stages * chunks; }
  [[nodiscard]] int stage_of(int virtual_stage) const { return virtual_stage % stages; }
  /// The rank that runs `virtual_stage` for this replica.
  [[nodiscard]] int rank_of(int virtual_stage) const {
    return (stage_of(virtual_stage) * replicas) + replica;
  }

  /// The virtual stage of each layer. `balance` has the number of layers in each virtual stage. If
  /// it is empty, the layers are divided so that their `weights` add up about evenly.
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
