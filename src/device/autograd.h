#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace isograd {

/// A `shared_ptr` up to LibTorch 2.12, and an `intrusive_ptr` from 2.13.
using NodePtr = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

}  // namespace isograd
