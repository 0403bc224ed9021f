#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <vector>

#include "comm/kernels.h"

namespace isograd {

/// Finds the ranks whose terms of a sum are not finite. It reads each result while that is still in
/// the nearest cache, and the terms only if it is not finite. Thread-safe.
class NonFiniteDetector {
 public:
  /// It starts out not watching.
  void set_watching(bool watching) { watching_ = watching; }

  /// As `reduce_terms`, whose terms are by rank.
  void reduce(std::span<const std::byte* const> terms, std::byte* out, std::size_t count,
              at::ScalarType dtype, Reduction reduction);

  /// The communicator's ranks that were found since the last call, in the elements that this rank
  /// reduced.
  std::vector<int> take();

 private:
  void blame(std::span<const std::byte* const> terms, const std::byte* out, std::size_t count,
             at::ScalarType dtype);

  std::atomic<bool> watching_{false};
  std::mutex mutex_;
  std::set<int> ranks_;
};

}  // namespace isograd
