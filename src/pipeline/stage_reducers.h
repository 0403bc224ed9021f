#pragma once

#include <isograd/pipeline.h>

#include <memory>
#include <set>
#include <vector>

#include "gradients/param_layout.h"
#include "gradients/reducer.h"
#include "gradients/step.h"
#include "pipeline/stage_parameters.h"

namespace isograd {

/// Sums each gradient once over all ranks that have its parameter: the stage's replicas, and for a
/// tied weight those of the other stages too. It has one `Reducer` for each `TensorSet`.
///
/// The reducers share a `Step` of their own. So the end of a micro-batch's backward commits
/// nothing, and an exception in it aborts no data-parallel wrapper outside the pipeline.
class StageReducers {
 public:
  /// Collective. Enters the pipeline in each tensor's layout, and gives every copy of a tensor the
  /// values that its first user has in replica 0. `parameters` must outlive this.
  StageReducers(const StageParameters& parameters, int stages, const PipelineOptions& options);

  /// Collective. For `StageShards`, which has taken over the parameters that are not tied.
  void drop_untied_parameters();

  /// Local. Comes before the first backward pass of a step.
  void begin_step();
  /// Local. Comes before a virtual stage's backward pass of the last micro-batch. A set's buckets
  /// may be sent during the last such pass among its users.
  void before_last_backward(int virtual_stage);
  /// Collective, even after a pass that threw. Leaves the summed gradients in the parameters.
  void commit();

 private:
  struct SetReducer {
    std::shared_ptr<Reducer> reducer;
    const TensorSet* set = nullptr;
    /// The users whose last backward pass of this step is still to come.
    std::set<int> unfinished;
  };

  [[nodiscard]] const std::shared_ptr<Communicator>& comm_of(const TensorSet& set) const;
  /// Collective over the set's ranks.
  void add_reducer(const TensorSet& set, const std::vector<StageTensor>& members);

  const StageParameters& parameters_;
  const std::shared_ptr<Step> step_ = std::make_shared<Step>(Step::Trigger::Request);
  const ReducerOptions options_;
  std::vector<LayoutEntry> layout_entries_;
  /// A set that no other rank has needs no reducer.
  std::vector<SetReducer> reducers_;
};

}  // namespace isograd
