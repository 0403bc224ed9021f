#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "pipeline/runner.h"
#include "sharding/partial_model.h"

namespace isograd {

/// One rank of a pipeline, in either language. Its calls are collective over all ranks, and those
/// of `Pipeline`. One thread at a time.
class Executor {
 public:
  /// `holdings` are the tensors of this rank's parts. `assigned` has the part of each layer, for
  /// the ranks to compare.
  Executor(const Layout& layout, std::vector<Holding> holdings, const std::vector<int>& assigned,
           const PipelineOptions& options);

  /// Its `world` is a communicator of the pipeline's own.
  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// Over the replicas of this stage.
  [[nodiscard]] const std::shared_ptr<Communicator>& replicas() const { return replicas_; }
  [[nodiscard]] const Holdings& holdings() const { return holdings_; }

  double forward_backward(const Workload& workload, double loss_scale);
  double evaluate(const Workload& workload);
  Tensors forward(const Workload& workload);
  at::Tensor clip_grad_norm(double max_norm, double norm_type);

 private:
  enum class Purpose : std::uint8_t { Training, Evaluation, Outputs };
  struct Opening {
    std::int64_t rows = 0;
    std::int64_t all_rows = 0;
  };

  Opening open(Purpose purpose, const Workload& workload, double loss_scale);
  /// Returns the sums over all ranks, and on all of them a failure if any has one.
  Runner::Outcome run(Purpose purpose, const Workload& workload, const Opening& opening,
                      double loss_scale);
  void spread_overflow();

  const Layout layout_;
  const PipelineOptions options_;
  const c10::Device device_;
  const std::shared_ptr<Communicator> replicas_;
  Holdings holdings_;
  Post post_;
  std::optional<PartialModel> partial_;
};

}  // namespace isograd
