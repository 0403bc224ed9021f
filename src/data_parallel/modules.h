#pragma once

#include <isograd/data_parallel.h>

#include <memory>
#include <vector>

#include "gradients/model.h"
#include "sharding/sharded_model.h"

namespace isograd {

/// A C++ or TorchScript module as a `Model`. The result keeps the module alive.
std::unique_ptr<Model> model_of(std::shared_ptr<const torch::nn::Module> module);
std::unique_ptr<Model> model_of(const torch::jit::Module& module);

/// Finds the paths of each of `modules` under `root`, which may be null.
std::vector<UnitSpec> locate(const torch::nn::Module* root,
                             const std::vector<std::shared_ptr<torch::nn::Module>>& modules);

}  // namespace isograd
