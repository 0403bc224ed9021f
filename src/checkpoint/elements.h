#pragma once

// Copies ranges of a tensor's elements, counted in row-major order, without flattening the tensor.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace isograd::checkpoint {

/// Throws a `UsageError` that names `place` unless a checkpoint can hold `tensor`.
void check_storable(const at::Tensor& tensor, const std::string& place);

/// These copy between `flat`, which is on the CPU, and as many elements of `tensor` from `begin`
/// on. `tensor` may have any strides and device. Both block, convert dtypes, and are unseen by
/// autograd.
void copy_out(const at::Tensor& tensor, std::int64_t begin, const at::Tensor& flat);
void copy_in(const at::Tensor& tensor, std::int64_t begin, const at::Tensor& flat);

/// The memory of a contiguous tensor on the CPU.
std::string_view bytes_of(const at::Tensor& tensor);
/// The same for any tensor whose memory is just its elements, in order. Otherwise `nullopt`.
std::optional<std::string_view> plain_bytes_of(const at::Tensor& tensor);
/// A copy, as a flat tensor of uint8.
at::Tensor tensor_of(std::string_view bytes);

}  // namespace isograd::checkpoint
