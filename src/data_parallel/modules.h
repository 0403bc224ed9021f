#pragma once

#include <isograd/data_parallel.h>

#include <memory>

#include "gradients/model.h"

namespace isograd {

/// Both keep the module alive.
std::unique_ptr<Model> model_of(std::shared_ptr<torch::nn::Module> module);
std::unique_ptr<Model> model_of(const torch::jit::Module& module);

}  // namespace isograd
