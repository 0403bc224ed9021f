#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

namespace isograd {

/// Local. The indices of two of `tensors` that have a byte of memory in common, and for which
/// `matters` holds. Views of one buffer whose elements only interleave have none in common. It
/// ignores tensors without memory of their own, such as sharded ones.
std::optional<std::pair<std::size_t, std::size_t>> find_aliases(
    std::span<const at::Tensor> tensors, c10::function_ref<bool(std::size_t, std::size_t)> matters);

}  // namespace isograd
