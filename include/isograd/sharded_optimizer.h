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
/// The type of the options chooses the algorithm: SGD, Adam, AdamW, RMSprop or Adagrad. Groups,
/// `add_param_group`, schedulers and `zero_grad` work as usual, and all ranks must have the same
/// settings. Parameters of 16 bits are updated in 32. Use one thread at a time.
///
/// The ranks' gradients must be equal, as `DataParallel` makes them. Give that this optimizer in
/// place of a group to shard the gradients too.
class ShardedOptimizer final : public torch::optim::Optimizer {
 public:
  /// Makes an optimizer of any other type for a rank's groups, which may be empty and have their
  /// options. It gets whole tensors. It is also called for a trial on small tensors.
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
  /// Returns the norm that they had, which is the same on all ranks. `norm_type` may be infinity.
  at::Tensor clip_grad_norm(double max_norm, double norm_type = 2);

  /// These throw, since no rank has all of the state. Use `isograd::save` and `isograd::load`.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct ShardingInternals;

  std::shared_ptr<ShardedOptimizerImpl> impl_;
};

}  // namespace isograd
