#pragma once

// Reads and writes tensors on any device, on the current stream. Autograd records none of it.

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace isograd {

/// A new tensor on `tensor`'s memory, unknown to autograd and to Python. Writes to it bump no
/// version counter. Dropping it never needs the GIL, as dropping a tensor that Python has seen
/// does. A lazy tensor has no memory, and is returned as it is.
at::Tensor alias_of(const at::Tensor& tensor);

/// As `alias_of`, for the elements of a contiguous tensor from `begin` on, in a shape of `sizes`.
at::Tensor flat_view(const at::Tensor& tensor, std::int64_t begin, at::IntArrayRef sizes);

/// Whether the elements lie in row-major order, with no conjugation or negation still to apply.
bool is_contiguous(const at::Tensor& tensor);
at::Tensor contiguous_copy(const at::Tensor& tensor);
/// `tensor` if it is contiguous, and otherwise a contiguous copy.
at::Tensor contiguous(const at::Tensor& tensor);
/// A contiguous alias or copy with elements of `dtype`, of a tensor that may be sparse.
at::Tensor contiguous_as(const at::Tensor& tensor, at::ScalarType dtype);

/// float32 for the narrower floats, and `dtype` itself for any other.
at::ScalarType widened(at::ScalarType dtype);

/// Whether both are dense, with their elements in the same order. Their dtypes may differ.
bool laid_out_alike(const at::Tensor& one, const at::Tensor& other);

/// When the target of a copy will be read. A late read would miss the CPU's cache anyway, so the
/// copy uses non-temporal stores.
enum class NextRead : std::uint8_t { Soon, Late };

/// Copies between tensors of equal sizes on one device. `from` may be sparse. The two must not
/// overlap if the next read is late.
void copy_values(const at::Tensor& to, const at::Tensor& from, NextRead read = NextRead::Soon);

}  // namespace isograd
