#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace isograd::testing {

/// Runs `function` without a graph now, and again inside a nested backward pass.
at::Tensor reentrant_checkpoint(const std::function<at::Tensor(const at::Tensor&)>& function,
                                const at::Tensor& input);

}  // namespace isograd::testing
