#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <string>
#include <vector>

#include "sharding/optimizer.h"

namespace isograd {

/// One of LibTorch's optimizers, as plain values.
struct OptimizerSpec {
  std::string kind;
  Fields settings;
};

/// Throws a `UsageError` for options of any other.
OptimizerSpec optimizer_spec_of(const torch::optim::OptimizerOptions& options);
std::unique_ptr<torch::optim::Optimizer> make_optimizer(const OptimizerSpec& spec,
                                                        const std::vector<at::Tensor>& parameters);

}  // namespace isograd
