#pragma once

// How far apart two tensors are, and how far rounding can take them.

#include <ATen/core/Tensor.h>

#include <optional>

namespace isograd::verification {

/// A flat copy on the CPU, in real numbers of at least 32 bits. `tensor` may be sparse.
at::Tensor values_of(const at::Tensor& tensor);
/// The reverse: in the dtype and shape of `parameter`, and on its device.
at::Tensor shaped_like(const at::Tensor& parameter, const at::Tensor& values);

/// Copies `from` into `to` if they are dense tensors of the same shape, dtype and device. Equal
/// tensors are left alone, because a constant may be an expanded tensor, which cannot be written
/// to.
void take_values(const at::Tensor& to, const at::Tensor& from);

double norm_of(const at::Tensor& values);
/// The norm of the difference divided by `scale`, or infinity in place of NaN.
double error_of(const at::Tensor& actual, const at::Tensor& expected, double scale);

/// The less precise of the two. `first` is floating, and `second` counts only if it is.
at::ScalarType coarser(at::ScalarType first, at::ScalarType second);

/// What counts as rounding in a parameter.
class Tolerance {
 public:
  Tolerance(at::ScalarType dtype, std::optional<double> chosen);

  [[nodiscard]] double relative() const { return relative_; }
  /// `terms` is the mean norm of the replicas' gradients, which may cancel in `expected`. `typical`
  /// is the usual size of an element over all gradients. It sets the allowance for a gradient that
  /// is zero in theory, and so consists only of rounding errors.
  [[nodiscard]] bool admits_gradient(const at::Tensor& actual, const at::Tensor& expected,
                                     double terms, double typical) const;
  [[nodiscard]] bool admits_weight(const at::Tensor& actual, const at::Tensor& expected,
                                   const at::Tensor& before) const;

 private:
  double epsilon_;
  double relative_;
};

}  // namespace isograd::verification
