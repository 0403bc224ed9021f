#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

#include "comm/call_scope.h"

namespace isograd {

/// Some elements that one rank sends to another, or copies within itself.
struct RangeCopy {
  int from = 0;
  int to = 0;
  std::int64_t count = 0;
  /// The dtype, and this rank's device of the kind that the elements are on.
  at::TensorOptions options;
  /// Contiguous. Each is needed only on its own rank.
  at::Tensor source;
  at::Tensor target;
};

/// Collective. Makes all of the `copies`, which every rank lists alike.
void copy_ranges(const CallScope& scope, std::span<const RangeCopy> copies);

}  // namespace isograd
