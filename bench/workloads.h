#pragma once

#include <torch/torch.h>

#include <functional>
#include <string>

namespace bench {

/// A model with a fixed batch.
struct Workload {
  torch::nn::Sequential model;
  /// Runs the forward pass.
  std::function<torch::Tensor()> loss;
};

/// A new copy of "tiny", "deep", "gpt" or "wide". All copies start with the same weights, and those
/// of one rank have the same batch.
Workload make_workload(const std::string& name, int rank);

}  // namespace bench
