#pragma once

// Hybrid sharding: several groups each shard a copy of the model. Gradients are reduce-scattered
// within each group during backward, and in the commit the owners of each range average it.
//
// Averaging leaves unchanged what the ranges held before the step, which is the same in all groups.
// So the groups divide their own terms by only their part of the step's divisor.

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

namespace isograd {

class Communicator;

struct HybridRanks {
  /// This rank's group.
  std::shared_ptr<Communicator> shards;
  /// The ranks that own the same ranges as this one, one from each group.
  std::shared_ptr<Communicator> copies;
};

/// Collective. Replaces each of the contiguous `ranges` with its mean over the ranks of `copies`.
void average_copies(Communicator& copies, std::span<const at::Tensor> ranges);

}  // namespace isograd
