#pragma once

// Levels 2 and 3 within a pipeline's stage. The weights that no other stage uses are sharded among
// the stage's replicas, as a wrapper would shard them.
//
// A stage whose weights fit into `keep_bytes` gathers them once in a call, and reduces its
// gradients once. A larger stage *streams*: it keeps only the units that fit, gathers the others
// for each use, and reduces after each micro-batch's backward pass.
//
// So the replicas run each action of the schedule together. One that has finished the action, has
// no such micro-batch or has thrown joins, as a wrapper's rank does that has run out of batches: it
// serves the others' gathers until all have joined. No abort is needed.

#include <isograd/pipeline.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "pipeline/stage_parameters.h"
#include "sharding/sharded_model.h"
#include "sharding/unshard_scope.h"

namespace isograd {

/// All calls are collective over the stage's replicas, which make them in this order for each call
/// of the pipeline:
///
///     gather_kept, serve
///     for each action:   [begin_backward]   <compute>   serve   [end_backward]
///     release_kept, [commit]
///
/// Only `gather_kept` may be left out by a rank that has thrown.
class StageShards {
 public:
  /// Throws a `UsageError` for arguments that the constructor cannot take, and changes nothing.
  static void check(const StageParameters& parameters,
                    const std::shared_ptr<ShardedOptimizerImpl>& optimizer,
                    const std::vector<UnitSpec>& units);
  StageShards(const StageParameters& parameters,
              const std::shared_ptr<ShardedOptimizerImpl>& optimizer,
              const std::vector<UnitSpec>& units, std::int64_t keep_bytes,
              const PipelineOptions& options);

  void gather_kept();
  void release_kept() { kept_scope_.reset(); }

  enum class After : std::uint8_t { GatheringKept, Action };
  /// Serves the other replicas until all have done that `work`. Returns what has gone wrong
  /// meanwhile, if the job can go on.
  [[nodiscard]] std::exception_ptr serve(After work);

  /// `is_last` says whether it is the last of the call that this rank computes.
  void begin_backward(bool is_last);
  void end_backward();
  /// Leaves the summed gradients in the parameters.
  void commit();

 private:
  /// Null if the stage has no weights of its own.
  std::shared_ptr<Reducer> reducer_;
  /// Null at level 2.
  std::shared_ptr<Unsharder> unsharder_;
  std::vector<UnshardScope::Target> kept_;
  std::optional<UnshardScope> kept_scope_;
  bool streams_ = false;
  bool keeps_all_units_ = true;
  /// The whole gradients of earlier micro-batches, which a commit would otherwise sum again.
  std::vector<std::pair<at::Tensor, at::Tensor>> summed_;
};

}  // namespace isograd
