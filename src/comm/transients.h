#pragma once

#include <ATen/core/Tensor.h>
#include <malloc.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <set>
#include <span>

#include "comm/tensor_pool.h"

namespace isograd {

/// Hands the memory that glibc keeps after `free` back to the system. It does nothing in a process
/// that has set `MALLOC_TRIM_THRESHOLD_`.
inline void release_freed_memory() {
#ifdef __GLIBC__
  static const bool is_chosen = std::getenv("MALLOC_TRIM_THRESHOLD_") != nullptr;
  if (!is_chosen) {
    ::malloc_trim(0);
  }
#endif
}

/// Keeps the memory of large CPU tensors that are made and dropped in turn from piling up.
///
/// glibc often cannot put an aligned block into the hole that a block of the same size has left,
/// and keeps the hole resident. This counts the memory that such tensors have touched, and releases
/// freed memory when that is several times what they need at once.
///
/// `tensors` are in use together, and will be dropped soon. Undefined and pooled ones are ignored.
inline void note_transients(std::span<const at::Tensor> tensors) {
  constexpr std::size_t kGrain = std::size_t{256} << 10;
  constexpr std::size_t kSmallest = 2 * kGrain;
  // From this size on, glibc maps each block and unmaps it again.
  constexpr std::size_t kMapped = std::size_t{32} << 20;
  constexpr std::size_t kMostTimes = 4;
  thread_local std::set<std::uintptr_t> touched;
  thread_local std::size_t most_at_once = 0;

  std::set<std::uintptr_t> grains;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.is_cpu() && tensor.nbytes() >= kSmallest &&
        tensor.nbytes() < kMapped && !is_pooled(tensor)) {
      const auto start = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
      for (auto grain = start / kGrain; grain < (start + tensor.nbytes()) / kGrain; ++grain) {
        grains.insert(grain);
      }
    }
  }
  most_at_once = std::max(most_at_once, grains.size());
  touched.insert(grains.begin(), grains.end());
  if (touched.size() > kMostTimes * most_at_once) {
    release_freed_memory();
    touched = std::move(grains);
  }
}

}  // namespace isograd
