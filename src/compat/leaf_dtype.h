#pragma once

// Changes the dtype of a parameter in the middle of a step. `set_data` will not do: it replaces the
// parameter's accumulator, to which the graph and the reducer's hooks refer.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace isograd {

/// Makes `leaf` a tensor of `dtype` on `storage`. It keeps its identity, sizes, strides, version
/// and accumulator. Its views stay on the former storage.
inline void set_storage_and_dtype(const at::Tensor& leaf, c10::Storage storage,
                                  at::ScalarType dtype) {
  leaf.unsafeGetTensorImpl()->set_storage_and_dtype(std::move(storage),
                                                    c10::scalarTypeToTypeMeta(dtype));
}

/// Autograd converts each gradient to the dtype that the leaf had when its accumulator was made.
/// This has it convert them to the leaf's present dtype.
inline void update_gradient_dtype(const at::Tensor& leaf) {
  if (const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(leaf);
      accumulator && accumulator->input_metadata(0).dtype() != leaf.dtype()) {
    accumulator->clear_input_metadata();
    accumulator->add_input_metadata(leaf);
  }
}

}  // namespace isograd
