#pragma once

#include <torch/torch.h>

#include <functional>
#include <vector>

#include "workloads.h"

namespace bench {

inline constexpr double kLearningRate = 1e-5;

/// Trains a workload with LibTorch's fused AdamW kernel. `torch::optim::AdamW` is several times
/// slower, which would hide the cost of communication.
class Trainer {
 public:
  explicit Trainer(Workload workload);

  /// Clears the gradients to undefined, and runs forward and backward.
  void compute_gradients();
  /// Computes the gradients and updates the weights.
  void step();

  [[nodiscard]] std::vector<torch::Tensor> gradients() const;

 private:
  std::function<torch::Tensor()> loss_;
  std::vector<torch::Tensor> parameters_;
  std::vector<torch::Tensor> averages_;
  std::vector<torch::Tensor> squares_;
  torch::Tensor steps_ = torch::zeros({});
  /// The kernel wants a count for each parameter. These are all `steps_`.
  std::vector<torch::Tensor> steps_by_parameter_;
};

}  // namespace bench
