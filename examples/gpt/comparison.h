#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

namespace gpt {

/// How the gradients of two copies of a model compare. Unlike `isograd::verify`, this looks at the
/// model that is being trained, and tells equal bits from rounding.
struct Comparison {
  enum class Verdict : std::uint8_t { BitIdentical, WithinRounding, Different };

  Verdict verdict = Verdict::BitIdentical;
  /// Unless they are bit-identical: the largest difference in any element, and where it is.
  double difference = 0;
  std::string parameter;
};

/// Every parameter of both models must have a float32 gradient. NaN is never within rounding.
Comparison compare_gradients(const torch::nn::Module& actual, const torch::nn::Module& expected);
/// Compares `norm` with the joint norm of the parameters' gradients.
Comparison compare_norms(double norm, const std::vector<torch::Tensor>& expected);

std::ostream& operator<<(std::ostream& stream, const Comparison& comparison);

}  // namespace gpt
