#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace isograd {

/// A `shared_ptr` up to LibTorch 2.12, and an `intrusive_ptr` from 2.13.
using NodePtr = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

template <typename Derived, typename... Arguments>
NodePtr make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Derived>) {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Derived>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace isograd
