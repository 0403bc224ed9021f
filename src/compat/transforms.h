#pragma once

// torch.func's transforms and forward-mode autograd wrap tensors, and intercept all operators.

#include <ATen/core/Tensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <vector>

namespace isograd {

/// While this lives, the thread's operators take and return plain tensors, even under a transform.
class TransformsOff {
  c10::impl::ExcludeDispatchKeyGuard guard_{
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                           c10::DispatchKey::FuncTorchDynamicLayerBackMode})};
};

/// `tensor`, the tensors that it wraps, and the tangents of all those. Each may have its own graph.
inline std::vector<at::Tensor> layers_of(const at::Tensor& tensor) {
  std::vector<at::Tensor> layers{tensor};
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const at::Tensor layer = layers[index];
    if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(layer)) {
      layers.push_back(wrapper->value());
    } else if (const auto* batched = at::functorch::maybeGetBatchedImpl(layer)) {
      layers.push_back(batched->value());
    }
    if (const at::Tensor& tangent = layer._fw_grad(/*level=*/0); tangent.defined()) {
      layers.push_back(tangent);
    }
  }
  return layers;
}

}  // namespace isograd
