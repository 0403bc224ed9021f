#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <string>
#include <vector>

#include "sharding/optimizer.h"

namespace isograd {

/// One of LibTorch's optimizers, as plain values.
struct OptimizerRecipe {
  std::string kind;
  Fields settings;
};

/// Throws a `UsageError` for options of any other.
OptimizerRecipe recipe_of(const torch::optim::OptimizerOptions& options);
std::unique_ptr<torch::optim::Optimizer> make_optimizer(const OptimizerRecipe& recipe,
                                                        const std::vector<at::Tensor>& parameters);

}  // namespace isograd
