#pragma once

#include <ATen/core/Tensor.h>

#include "comm/call_scope.h"

namespace isograd {

/// Returns the sum of the ranks' COO tensors, taken in rank order and divided by `divisor`, as a
/// coalesced one. A tensor with no entries may have any number of sparse dimensions.
at::Tensor all_reduce_sparse(const CallScope& scope, const at::Tensor& sparse, double divisor);

}  // namespace isograd
