#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "gradients/reducer.h"
#include "pipeline/topology.h"

namespace isograd {

/// A parameter or buffer that this rank's parts use.
struct StageTensor {
  at::Tensor tensor;
  bool is_buffer = false;
  /// Those that this rank knows in the unsplit model. The first is the same on all ranks.
  std::vector<std::string> names;
  std::set<int> virtual_stages;
  /// Set by `StageParameters`: whether no earlier part, on another stage, uses it.
  bool is_first_user = true;
};

/// Finds out which stages share which tensors, and sums each gradient once over all ranks that hold
/// its parameter.
///
/// Tensors that the same parts use form a league with one reducer. All ranks close their reducers
/// in one order.
class StageParameters {
 public:
  /// Collective. Gives every copy the values of its first user's in replica 0.
  StageParameters(std::vector<StageTensor> tensors, const PipelineTopology& topology,
                  const PipelineOptions& options, const std::shared_ptr<Communicator>& replicas);

  [[nodiscard]] const std::vector<StageTensor>& all() const { return tensors_; }
  /// Whether it is this rank's to update, and not a copy that is sent to it.
  [[nodiscard]] bool is_own(const StageTensor& used) const;

  /// Collective. Sends the shared weights on, or says how their copies differ if they do.
  [[nodiscard]] std::string prepare_shared();

  /// Local. Sets the gradients aside, so that the coming passes start from none.
  void begin_step();
  /// Local. Says which part's backward comes next, and whether it is that part's last.
  void before_backward(int virtual_stage, bool is_last);
  /// Collective. Leaves the sums of this step's gradients in the parameters.
  void reduce();
  /// Local. Multiplies this step's gradients by `factor`, and adds those that were set aside.
  void end_step(double factor);
  /// Local. Drops this step's gradients, and brings the others back.
  void undo_step();

  /// This rank's gradients.
  [[nodiscard]] std::vector<at::Tensor> gradients() const;

 private:
  struct TensorSet {
    std::vector<std::size_t> members;
    /// This rank's parts that use them, and those of which a backward is still to come.
    std::set<int> virtual_stages;
    std::set<int> unfinished;
    /// Over the ranks that hold them, if they are on several stages.
    std::shared_ptr<Communicator> stages;
    /// Null if this rank alone holds them.
    std::shared_ptr<Reducer> reducer;
  };

  void form_set(const std::set<int>& virtual_stages, const std::vector<std::size_t>& members,
                const PipelineTopology& topology, const PipelineOptions& options,
                const std::shared_ptr<Communicator>& replicas);
  [[nodiscard]] std::string compare_copies(const TensorSet& set) const;

  std::vector<StageTensor> tensors_;
  const Shared shared_;
  std::vector<TensorSet> sets_;
  std::vector<at::Tensor> set_aside_;
  std::int64_t comparisons_ = 0;
};

}  // namespace isograd
