#pragma once

#include <ATen/core/Tensor.h>
#include <isograd/verify.h>

#include <string>
#include <vector>

namespace isograd::verification {

/// The same few elements of everything that is known about a wrong gradient, in float64.
struct Evidence {
  at::Tensor actual;
  at::Tensor expected;
  /// A row for each replica: its gradient alone.
  at::Tensor replicas;
  /// Each replica's share of `expected`. They add up to 1.
  std::vector<double> weights;
  /// A row for each place where the model uses the parameter, which add up to `expected`.
  /// Undefined unless there are several.
  at::Tensor uses;
  /// Whether the ranks that have the gradient have the same one.
  bool ranks_agree = false;
  /// Whether a replica is several ranks.
  bool has_stages = false;
  double tolerance = 0;
};

struct Diagnosis {
  Difference::Cause cause = Difference::Cause::Unknown;
  /// Whole sentences.
  std::string explanation;
};

/// Finds the fault that would give these numbers. A pure function.
Diagnosis diagnose(const Evidence& evidence);

}  // namespace isograd::verification
