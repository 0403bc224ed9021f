#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace isograd {

/// An uninitialised tensor, for long-lived data that is read from end to end again and again. On
/// the CPU it asks for huge pages, which avoid most TLB misses.
inline at::Tensor empty_huge_pages(at::IntArrayRef sizes, const at::TensorOptions& options) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  at::Tensor tensor = at::empty(sizes, options);
  if (tensor.is_cpu() && tensor.nbytes() >= kHugePage) {
    auto* start = static_cast<std::byte*>(tensor.data_ptr());
    const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
    // Only the huge pages that the tensor fills, so that it takes no more memory. A refusal costs
    // only speed.
    ::madvise(start + skipped, (tensor.nbytes() - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return tensor;
}

}  // namespace isograd
