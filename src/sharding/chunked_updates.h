#pragma once

#include <c10/util/flat_hash_map.h>

#include "comm/coalesced.h"
#include "compat/tensor.h"
#include "sharding/local_optimizer.h"
#include "sharding/param_shard.h"

namespace isograd {

/// Puts off the update of long slices until the all-gather of the new weights is about to send
/// them. Each chunk is then updated and sent while it is in the CPU's cache. For one step.
class ChunkedUpdates {
 public:
  /// Takes the shard's update from `local` if that pays. Call it before `local` steps.
  void defer(LocalOptimizer& local, const ParamShard& shard, const ParamShard::Weights& weights);
  /// Makes the deferred updates of `batch` as its elements are needed. It must not outlive this.
  [[nodiscard]] Producer producer_for(const ShardBatch& batch) const;

 private:
  /// By this rank's range of the weights.
  ska::flat_hash_map<TensorId, LocalOptimizer::ChunkedUpdate> updates_;
};

}  // namespace isograd
