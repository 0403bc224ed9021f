#pragma once

#include <ATen/core/Tensor.h>
#include <isograd/verify.h>

#include <cstdint>
#include <map>
#include <string>

namespace isograd::verification {

/// The same few elements of everything that is known about a wrong gradient, in float64.
struct Evidence {
  at::Tensor actual;
  /// The mean of all ranks' copies of `actual`. Undefined if they agree, or if a replica is one
  /// rank.
  at::Tensor mean_of_copies;
  at::Tensor expected;
  /// A row for each micro-batch of each replica in turn: its gradient alone.
  at::Tensor batches;
  /// Each batch's share of `expected`. They add up to 1.
  at::Tensor weights;
  int microbatches = 1;
  /// A row for each place where the model uses the parameter, which add up to `expected`.
  /// Undefined unless there are several.
  at::Tensor uses;
  /// Whether the ranks that have the gradient have the same one.
  bool ranks_agree = false;
  int ranks_per_replica = 1;
  double tolerance = 0;
};

/// What is known about a wrong norm of right gradients.
struct NormEvidence {
  double actual = 0;
  double expected = 0;
  /// The norm of the elements that this rank has.
  double own = 0;
  /// The sum of the squares of the gradients' elements, by how many ranks have a copy of each.
  std::map<std::int64_t, double> squares;
  double tolerance = 0;
};

struct Diagnosis {
  Difference::Cause cause = Difference::Cause::Unknown;
  /// Whole sentences.
  std::string explanation;
};

/// These find the fault that would give the numbers. They are pure functions.
Diagnosis diagnose(const Evidence& evidence);
Diagnosis diagnose(const NormEvidence& evidence);

}  // namespace isograd::verification
