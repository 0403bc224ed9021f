#pragma once

// For building a tensor on bytes that came from another process.

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>

#include <cstddef>
#include <utility>

namespace isograd {

/// The bytes from a tensor's first element to the end of its last. Throws if that overflows.
inline std::size_t bytes_spanned(at::IntArrayRef sizes, at::IntArrayRef strides,
                                 std::size_t element_size) {
  return at::detail::computeStorageNbytes(sizes, strides, element_size);
}

/// The bytes of a contiguous tensor. Throws if that overflows.
inline std::size_t bytes_if_contiguous(at::IntArrayRef sizes, std::size_t element_size) {
  return at::detail::computeStorageNbytesContiguous(sizes, element_size);
}

/// An ordinary, resizable storage that takes over `memory`, which is from the CPU's allocator.
inline c10::Storage adopt_cpu_memory(c10::DataPtr memory, std::size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(memory), c10::GetCPUAllocator(),
          /*resizable=*/true};
}

}  // namespace isograd
