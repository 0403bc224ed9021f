#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <string>
#include <vector>

#include "sharding/optimizer.h"

namespace isograd {

/// The type and settings of one of LibTorch's optimizers, as values that can be sent to a worker.
struct OptimizerSpec {
  std::string kind;
  Fields settings;
};

/// Throws a `UsageError` unless `options` are those of SGD, Adam, AdamW, RMSprop or Adagrad.
OptimizerSpec optimizer_spec_of(const torch::optim::OptimizerOptions& options);
std::unique_ptr<torch::optim::Optimizer> make_optimizer(const OptimizerSpec& spec,
                                                        const std::vector<at::Tensor>& parameters);

}  // namespace isograd
