#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "comm/call_scope.h"

namespace isograd::elastic {

/// Collective. The Euclidean norm of the flat `ranges` of all ranks, which have 32 bits or more.
/// Its bits do not depend on where the tensors were cut, if that was at multiples of
/// `kVectorElements`.
double ordered_norm(const CallScope& scope, std::span<const at::Tensor> ranges);

}  // namespace isograd::elastic
