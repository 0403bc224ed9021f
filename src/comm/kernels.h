#pragma once

#include <c10/core/ScalarType.h>
#include <isograd/group.h>

#include <cstddef>
#include <span>

namespace isograd {

struct Reduction {
  ReduceOp op = ReduceOp::Sum;
  /// What `Average` divides by.
  double divisor = 1;
  /// For `PiecewiseTransport::reduce_parts`: whether the output's old value is the first term.
  bool adds_to_output = false;
};

[[nodiscard]] bool can_reduce(at::ScalarType dtype, ReduceOp op);

/// Sets each of `count` elements of `out` to `((terms[0] op terms[1]) op terms[2]) ...`, rounding
/// as LibTorch does for that expression, except that narrow floats are combined in 32 bits. `out`
/// may be one of the terms, but must not overlap one otherwise. Needs `can_reduce`.
void reduce_terms(std::span<const std::byte* const> terms, std::byte* out, std::size_t count,
                  at::ScalarType dtype, Reduction reduction);

/// Whether no value is an infinity or a NaN. It reads only floats of 16 bits or more, real or
/// complex, and returns true for other dtypes.
[[nodiscard]] bool are_finite(const std::byte* values, std::size_t count, at::ScalarType dtype);

}  // namespace isograd
