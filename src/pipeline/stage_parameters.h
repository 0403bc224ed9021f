#pragma once

#include <isograd/pipeline.h>

#include <memory>
#include <set>
#include <vector>

#include "pipeline/stage_description.h"
#include "pipeline/topology.h"

namespace isograd {

/// Tensors that exactly the same virtual stages use. The same ranks have them, and their gradients
/// are complete after the same backward pass, so they share one reducer.
struct TensorSet {
  std::vector<StageTensor> members;
  /// The virtual stages on this rank that use them.
  std::set<int> virtual_stages;
  /// Null unless they are tied across stages. Otherwise it spans all replicas of those stages, and
  /// its rank 0 is the first replica of their first user.
  std::shared_ptr<Communicator> tied_comm;
  /// Whether the first virtual stage that uses them runs on this rank.
  bool is_first_user = true;
};

/// This rank's parameters and buffers, and which other stages they are tied to.
class StageParameters {
 public:
  /// Collective. Finds the ties by the tensors' first names, and makes a communicator for each.
  StageParameters(std::vector<StageTensor> tensors, const PipelineTopology& topology,
                  Shared shared);

  [[nodiscard]] const StageDescription& description() const { return description_; }
  [[nodiscard]] const std::vector<StageTensor>& all() const { return description_.tensors; }
  /// Any two ranks list the sets that they share in the same order, so they can make collective
  /// calls for one set after another.
  [[nodiscard]] const std::vector<TensorSet>& sets() const { return sets_; }

 private:
  StageDescription description_;
  std::vector<TensorSet> sets_;
};

}  // namespace isograd
