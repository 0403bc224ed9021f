#pragma once

// An epoch is one order of all samples, whatever the number of ranks. The ranks take them in turn,
// so after each step they have had the first so many, and one number says where the job is.

#include <ATen/core/ivalue.h>
#include <isograd/sampler.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace isograd {

/// What is left of one epoch.
struct EpochOrder {
  std::size_t dataset_size = 0;
  DistributedSamplerOptions options;
  std::uint64_t epoch = 0;
  /// How many samples of the epoch the job has had already.
  std::size_t start = 0;

  /// The indices that `rank` gets.
  [[nodiscard]] std::vector<std::size_t> share_of(int rank, int ranks) const;
  /// The sampler's `state_dict` once each of `ranks` ranks has had `consumed` more samples.
  [[nodiscard]] c10::IValue state_after(std::size_t consumed, int ranks) const;
  /// This order at the epoch and the position of `state`. Throws a `UsageError` if that is no
  /// sampler's state, or is a position in another order.
  [[nodiscard]] EpochOrder resumed(const c10::IValue& state) const;
};

}  // namespace isograd
