#include "comparison.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gpt {
namespace {

/// The difference, relative to the model's largest gradient, that adding in another order explains.
constexpr double kRounding = 1e-5;

}  // namespace

Comparison compare_gradients(const torch::nn::Module& actual, const torch::nn::Module& expected) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto actual_parameters = actual.named_parameters();
  Comparison result;
  double scale = 0;
  for (const auto& parameter : expected.named_parameters()) {
    const torch::Tensor& got = actual_parameters[parameter.key()].grad();
    const torch::Tensor& wanted = parameter->grad();
    scale = std::max(scale, wanted.abs().max().item<double>());
    if (got.view(torch::kInt).equal(wanted.view(torch::kInt))) {
      continue;
    }
    const auto difference =
        (got - wanted).abs().max().to(torch::kDouble).nan_to_num(kInfinity).item<double>();
    if (difference >= result.difference) {
      result = {.verdict = Comparison::Verdict::WithinRounding,
                .difference = difference,
                .parameter = parameter.key()};
    }
  }
  if (result.difference > kRounding * scale) {
    result.verdict = Comparison::Verdict::Different;
  }
  return result;
}

Comparison compare_norms(double norm, const std::vector<torch::Tensor>& expected) {
  double squares = 0;
  for (const torch::Tensor& parameter : expected) {
    squares += parameter.grad().to(torch::kDouble).square().sum().item<double>();
  }
  const double difference = std::abs(norm - std::sqrt(squares));
  using enum Comparison::Verdict;
  return {difference <= kRounding * norm ? WithinRounding : Different, difference, "the norm"};
}

std::ostream& operator<<(std::ostream& stream, const Comparison& comparison) {
  using enum Comparison::Verdict;
  if (comparison.verdict == BitIdentical) {
    return stream << "bit-identical";
  }
  return stream << (comparison.verdict == WithinRounding ? "equal within rounding" : "DIFFERENT")
                << " (the largest difference is " << comparison.difference << ", in "
                << comparison.parameter << ')';
}

}  // namespace gpt
