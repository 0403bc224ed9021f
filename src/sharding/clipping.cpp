#include "sharding/clipping.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <cmath>

#include "base/text.h"

namespace isograd {

JointNorm::JointNorm(double order) : order_(order) {
  if (!(order > 0)) {
    throw UsageError(text("clip_grad_norm needs a positive norm_type, but got ", order, "."));
  }
}

void JointNorm::add(const at::Tensor& parameter, const at::Tensor& part) {
  const at::ScalarType wide = widened(parameter.scalar_type());
  device_ = parameter.is_cpu() ? device_ : parameter.device();
  dtype_ = c10::promoteTypes(dtype_, c10::toRealValueType(wide));
  if (!part.defined()) {
    return;
  }
  const c10::NoGradGuard no_grad;
  if (const at::Tensor values = part.is_sparse() ? part.coalesce().values() : part;
      values.numel() > 0) {
    norms_.push_back(at::linalg_vector_norm(values.to(wide), order_));
  }
}

at::Tensor JointNorm::total(Communicator& comm, Meeting meeting) const {
  const auto options = at::device(device_).dtype(dtype_);
  std::vector norms{at::zeros({}, options)};
  for (const at::Tensor& norm : norms_) {
    norms.push_back(norm.to(options));
  }
  // In 64 bits, where the power of a finite norm is finite.
  at::Tensor total = at::linalg_vector_norm(at::stack(norms).to(at::kDouble), order_);
  const bool largest = std::isinf(order_);
  total =
      (largest ? total : total.pow(order_)).to(meeting == Meeting::OnTheCpu ? c10::kCPU : device_);
  comm.run(Operation::all_reduce(total, largest ? ReduceOp::Max : ReduceOp::Sum), "clip_grad_norm");
  total = largest ? total : total.pow(1 / order_);
  return meeting == Meeting::OnTheCpu ? total : total.to(dtype_);
}

void clip_gradients(const std::vector<at::Tensor>& gradients, const at::Tensor& norm,
                    double max_norm) {
  if (!(max_norm >= 0)) {
    throw UsageError(text("clip_grad_norm needs a max_norm of 0 or more, but got ", max_norm, "."));
  }
  if (std::isinf(max_norm)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  at::Tensor factor = ((norm + 1e-6).reciprocal() * max_norm).clamp_max(1);
  for (const at::Tensor& gradient : gradients) {
    factor = factor.to(gradient.device());
    gradient.mul_(factor);
  }
}

}  // namespace isograd
