#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "pipeline/call_arguments.h"
#include "pipeline/schedule_runner.h"
#include "pipeline/stage_description.h"
#include "pipeline/stage_p2p.h"
#include "pipeline/stage_parameters.h"
#include "pipeline/stage_reducers.h"
#include "pipeline/stage_shards.h"
#include "pipeline/topology.h"

namespace isograd {

/// One rank of a pipeline: what the C++ and the Python `Pipeline` are both made of. Its calls do
/// what theirs do, and are collective over all ranks. One thread at a time.
///
/// In each call the ranks compare their arguments, bring tied weights up to date or compare them,
/// run the schedule, sum any gradients, and agree on the loss or on a failure.
class Executor {
 public:
  /// Collective. `tensors` are those of this rank's virtual stages. `assigned` has the virtual
  /// stage of each layer, which must be the same on all ranks.
  Executor(const PipelineTopology& topology, std::vector<StageTensor> tensors,
           const std::vector<int>& assigned, const PipelineOptions& options);

  /// Its `world` is a duplicate of the user's group, which only this pipeline uses.
  [[nodiscard]] const PipelineTopology& topology() const { return topology_; }
  [[nodiscard]] const StageDescription& description() const { return parameters_.description(); }

  /// `optimizer` is over the stage's replicas. The `units` of other stages have no paths.
  void shard(const std::shared_ptr<ShardedOptimizerImpl>& optimizer, std::vector<UnitSpec> units,
             std::int64_t keep_bytes);

  double forward_backward(const Workload& workload, double loss_scale);
  double evaluate(const Workload& workload);
  Tensors forward(const Workload& workload);
  at::Tensor clip_grad_norm(double max_norm, double norm_type);
  /// Local. Whether the latest `forward_backward` has filled all stages' gradients with NaN. A
  /// stage that has no gradient cannot tell otherwise.
  [[nodiscard]] bool overflowed() const { return overflowed_; }

 private:
  RowCounts begin_call(PipelineCall call, const Workload& workload, double loss_scale);
  /// Null unless the stage has layers that meet in one.
  [[nodiscard]] std::shared_ptr<TensorGroup> tensor_group() const;
  void prepare_tied_weights();
  /// The result has the loss and the count of all replicas. Throws a `StepAbortedError` on all
  /// ranks if any stage has thrown.
  ScheduleResult run(PipelineCall call, const Workload& workload, const RowCounts& counts,
                     double loss_scale);
  /// Fills all stages' gradients with NaN if any stage has one that is not finite. Each rank's loss
  /// scaler sees only its own stage, but all must skip the same steps.
  void spread_overflow();

  const PipelineTopology topology_;
  const PipelineOptions options_;
  const c10::Device device_;
  const StageParameters parameters_;
  /// Under tensor parallelism, the ranks that run this stage for this replica. Otherwise null.
  const std::shared_ptr<Communicator> tensor_ranks_;
  StageReducers reducers_;
  std::optional<StageShards> shards_;
  StageP2P p2p_;
  std::int64_t tied_comparisons_ = 0;
  /// How many calls have begun, by `PipelineCall`.
  std::array<std::uint64_t, 3> calls_{};
  bool overflowed_ = false;
};

/// The result keeps the executor alive, and with it the layouts of the stage's tensors. It is null
/// if `executor` is.
inline std::shared_ptr<const StageDescription> share_description(
    const std::shared_ptr<Executor>& executor) {
  return {executor, executor ? &executor->description() : nullptr};
}

}  // namespace isograd
