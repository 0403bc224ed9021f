#pragma once

#include <torch/nn/module.h>

namespace isograd {

/// The table of the parameters that `module` has registered itself, undefined ones included.
/// `Module::parameters` builds every name, which takes longer than a small model's all-reduce.
inline const auto& own_parameters(const torch::nn::Module& module) {
  // A subclass may form a pointer to the protected member, and that pointer works on any module.
  struct Access : torch::nn::Module {
    static auto table() { return &Access::parameters_; }
  };
  return module.*Access::table();
}

}  // namespace isograd
