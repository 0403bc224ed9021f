#include "verify/measures.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <cmath>
#include <limits>

#include "device/tensors.h"

namespace isograd::verification {
namespace {

struct Precision {
  /// The gap between 1 and the next number.
  double epsilon;
  /// Far above what another order of summation does to a deep model's gradient, and below the
  /// share of one rank in hundreds.
  double tolerance;
};

Precision precision_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kDouble:
      return {0x1p-52, 1e-10};
    case at::kFloat:
      return {0x1p-23, 1e-4};
    case at::kHalf:
      return {0x1p-10, 1e-2};
    default:
      return {0x1p-7, 4e-2};
  }
}

}  // namespace

at::Tensor values_of(const at::Tensor& tensor) {
  const at::Tensor dense =
      contiguous_copy(contiguous_as(tensor, widened(tensor.scalar_type())).cpu());
  return (dense.is_complex() ? at::view_as_real(dense) : dense).flatten();
}

at::Tensor shaped_like(const at::Tensor& parameter, const at::Tensor& values) {
  const at::Tensor flat =
      parameter.is_complex() ? at::view_as_complex(values.view({-1, 2})) : values;
  // With its strides, which fused optimizers take for granted.
  return parameter.detach().clone().copy_(flat.view(parameter.sizes()));
}

void take_values(const at::Tensor& to, const at::Tensor& from) {
  if (to.layout() == at::kStrided && from.layout() == at::kStrided && to.sizes() == from.sizes() &&
      to.dtype() == from.dtype() && to.device() == from.device() && !to.equal(from)) {
    copy_values(to, from);
  }
}

double norm_of(const at::Tensor& values) {
  return at::linalg_vector_norm(values, 2, std::nullopt, false, at::kDouble).item<double>();
}

double error_of(const at::Tensor& actual, const at::Tensor& expected, double scale) {
  const double error = norm_of(actual - expected) / scale;
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

at::ScalarType coarser(at::ScalarType first, at::ScalarType second) {
  const bool counts = c10::isFloatingType(second) || c10::isComplexType(second);
  return counts && precision_of(second).epsilon > precision_of(first).epsilon ? second : first;
}

Tolerance::Tolerance(at::ScalarType dtype, std::optional<double> chosen)
    : epsilon_(precision_of(dtype).epsilon),
      relative_(chosen.value_or(precision_of(dtype).tolerance)) {}

bool Tolerance::admits_gradient(const at::Tensor& actual, const at::Tensor& expected, double terms,
                                double typical) const {
  const double noise =
      std::min(relative_, epsilon_) * typical * std::sqrt(static_cast<double>(expected.numel()));
  const double distance = norm_of(actual - expected);
  return std::isfinite(distance) && distance <= (relative_ * terms) + noise;
}

bool Tolerance::admits_weight(const at::Tensor& actual, const at::Tensor& expected,
                              const at::Tensor& before) const {
  const at::Tensor last_digit = at::maximum(expected.abs(), before.abs()) * epsilon_;
  const double excess = norm_of(((actual - expected).abs() - last_digit).clamp_min(0));
  return std::isfinite(excess) && excess <= relative_ * norm_of(expected - before);
}

}  // namespace isograd::verification
