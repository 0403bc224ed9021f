#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "comm/kernels.h"

namespace isograd {

/// Finds the ranks that contribute infinities or NaNs to a reduction. It checks each block of the
/// result while that is still in the L1 cache, and reads the ranks' terms only if the block is not
/// finite. Thread-safe.
class NonFiniteDetector {
 public:
  /// Turns the check on or off. It starts off.
  void set_watching(bool watching) { watching_ = watching; }

  /// As `reduce_terms`, with the check. `terms` has one entry for each rank.
  void reduce(std::span<const std::byte* const> terms, std::byte* out, std::size_t count,
              at::ScalarType dtype, Reduction reduction);

  /// Returns the ranks that were found since the last call. Each rank may reduce only a share of
  /// the elements, and so know only some of them.
  std::vector<int> take();

 private:
  /// Notes the ranks whose terms are not finite. A term that `out` has overwritten cannot be read,
  /// so its rank is blamed only if no other is.
  void blame(std::span<const std::byte* const> terms, const std::byte* out, std::size_t count,
             at::ScalarType dtype);

  std::atomic<bool> watching_{false};
  std::mutex mutex_;
  std::set<int> ranks_;
};

}  // namespace isograd
