#pragma once

// A placeholder is a tensor on a sealed storage for which isograd implements a few operators. It
// has a dispatch key that comes before autograd's, which LibTorch leaves to other libraries. Every
// other operator falls through to its usual kernel, which throws when it reaches for the memory.

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace isograd {

at::Tensor make_placeholder(c10::Storage sealed, const at::TensorOptions& options,
                            at::IntArrayRef sizes);
/// Gives an ordinary tensor that dispatch key too. Its memory stays usable.
void mark_as_placeholder(const at::Tensor& tensor);

/// While this lives, the thread's operators take their usual kernels for placeholders.
c10::impl::ExcludeDispatchKeyGuard without_placeholder_kernels();

/// `tensor` may be undefined. A view of a placeholder is one too.
bool is_placeholder(const at::Tensor& tensor);

/// Kernels for ATen's operators that are registered with the result apply to placeholders, for as
/// long as the result lives.
torch::Library placeholder_kernels();

}  // namespace isograd
