#pragma once

#include <isograd/group.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <vector>

namespace isograd {

class ShardedOptimizerImpl;

/// An optimizer whose state and work are divided among a group's ranks.
///
/// isograd's sharding levels are ZeRO's stages. This class alone is level 1. Passing it to
/// `DataParallel` in place of a group shards the gradients too (level 2), and
/// `DataParallelOptions::shard_parameters` also shards the weights (level 3).
///
/// The type of the options chooses the algorithm: SGD, Adam, AdamW, RMSprop or Adagrad. Parameter
/// groups, `add_param_group`, schedulers and `zero_grad` work as usual, and all ranks must have the
/// same settings. Parameters of 16 bits are updated through float32 master weights. At level 1 the
/// ranks' gradients must be equal, as `DataParallel` makes them. Use one thread at a time.
class ShardedOptimizer final : public torch::optim::Optimizer {
 public:
  /// For any other algorithm: makes the optimizer that runs on this rank. It gets this rank's
  /// parameter groups, with their options. They hold whole tensors, not ranges, and may be empty.
  /// The factory is also called to try the optimizer out on small tensors.
  using Factory = std::function<std::unique_ptr<torch::optim::Optimizer>(
      const std::vector<torch::optim::OptimizerParamGroup>&)>;

  /// Collective. A parameter that is given twice in a group is updated once.
  ShardedOptimizer(std::vector<at::Tensor> parameters,
                   const torch::optim::OptimizerOptions& options, const Group& group,
                   const Factory& factory = nullptr);
  ShardedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const torch::optim::OptimizerOptions& defaults, const Group& group,
                   const Factory& factory = nullptr);
  ShardedOptimizer(ShardedOptimizer&&) = delete;
  ShardedOptimizer& operator=(ShardedOptimizer&&) = delete;
  ~ShardedOptimizer() override;

  /// Collective. Every rank has the new weights when it returns, unless they are sharded.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// Collective. Scales this optimizer's gradients so that their joint norm is at most `max_norm`.
  /// Returns their norm before clipping, which is the same on all ranks. `norm_type` may be
  /// infinity.
  at::Tensor clip_grad_norm(double max_norm, double norm_type = 2);

  /// These throw, since no rank has all of the state. Use `isograd::save` and `isograd::load`.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct ShardingInternals;

  std::shared_ptr<ShardedOptimizerImpl> impl_;
};

}  // namespace isograd
