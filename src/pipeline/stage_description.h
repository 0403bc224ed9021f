#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/functional.h>

#include <memory>
#include <set>
#include <string>
#include <vector>

namespace isograd {

class Communicator;

/// A parameter or buffer that this rank's stage uses.
struct StageTensor {
  at::Tensor tensor;
  bool is_buffer = false;
  /// Its names in the unsplit model, as far as this rank knows them. A tied tensor has several. The
  /// first is the same on all ranks.
  std::vector<std::string> names;
  /// The virtual stages on this rank that use it.
  std::set<int> virtual_stages;
  /// False for a copy of a tied weight that an earlier stage updates and transmits.
  bool is_own = true;
  /// False if an earlier stage uses it too.
  bool is_first_user = true;
};

inline std::vector<at::Tensor> tensors_in(const std::vector<StageTensor>& tensors) {
  return c10::fmap(tensors, [](const StageTensor& used) { return used.tensor; });
}

/// What code outside the pipeline, such as a checkpoint, needs to know about this rank's stage.
struct StageDescription {
  /// Over all ranks of the pipeline.
  std::shared_ptr<Communicator> world;
  /// `world` or, under tensor parallelism, one such group after another, by their tensor rank.
  std::shared_ptr<Communicator> everyone;
  /// Over the ranks that run this stage. They are consecutive in `world`, from `first_rank` on.
  std::shared_ptr<Communicator> replicas;
  int first_rank = 0;
  std::vector<StageTensor> tensors;
};

}  // namespace isograd
