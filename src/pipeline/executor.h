#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "pipeline/schedule_runner.h"
#include "sharding/partial_model.h"

namespace isograd {

enum class PipelineCall : std::uint8_t { ForwardBackward, Evaluate, Forward };

/// One rank of a pipeline, in either language. Its calls are collective over all ranks, and those
/// of `Pipeline`. One thread at a time.
class Executor {
 public:
  /// `parameters` are the tensors of this rank's parts. `assigned` has the part of each layer, for
  /// the ranks to compare.
  Executor(const PipelineTopology& topology, std::vector<StageTensor> tensors,
           const std::vector<int>& assigned, const PipelineOptions& options);

  /// Its `world` is a communicator of the pipeline's own.
  [[nodiscard]] const PipelineTopology& topology() const { return topology_; }
  /// Over the replicas of this stage.
  [[nodiscard]] const std::shared_ptr<Communicator>& replicas() const { return replicas_; }
  [[nodiscard]] const StageParameters& parameters() const { return parameters_; }

  double forward_backward(const Workload& workload, double loss_scale);
  double evaluate(const Workload& workload);
  Tensors forward(const Workload& workload);
  at::Tensor clip_grad_norm(double max_norm, double norm_type);

 private:
  struct RowCounts {
    std::int64_t rows = 0;
    std::int64_t all_rows = 0;
  };

  RowCounts begin_call(PipelineCall call, const Workload& workload, double loss_scale);
  /// Returns the sums over all ranks, and on all of them a failure if any has one.
  ScheduleResult run(PipelineCall call, const Workload& workload, const RowCounts& counts,
                     double loss_scale);
  void spread_overflow();

  const PipelineTopology topology_;
  const PipelineOptions options_;
  const c10::Device device_;
  const std::shared_ptr<Communicator> replicas_;
  StageParameters parameters_;
  StageP2P p2p_;
  std::optional<PartialModel> partial_;
};

}  // namespace isograd
