#include "pipeline/stage_reducers.h"

#include <string>

#include "comm/communicator.h"
#include "gradients/model.h"
#include "pipeline/stage_model.h"

namespace isograd {

StageReducers::StageReducers(const StageParameters& parameters, int stages,
                             const PipelineOptions& options)
    : parameters_(parameters), options_(reducer_options_of(options, step_)) {
  for (const TensorSet& set : parameters.sets()) {
    for (const StageTensor& member : set.members) {
      const ParamLayout::PipelineStage stage{stages, set.is_first_user, !member.is_own};
      // Each rank's loss is already divided by the rows of all replicas, so gradients are partial
      // sums.
      layout_entries_.push_back(add_to_layout(
          member.tensor,
          {.pipeline = stage, .replicas = comm_of(set), .partial_over = comm_of(set)}));
    }
    add_reducer(set, set.members);
  }
}

const std::shared_ptr<Communicator>& StageReducers::comm_of(const TensorSet& set) const {
  return set.tied_comm ? set.tied_comm : parameters_.description().replicas;
}

void StageReducers::add_reducer(const TensorSet& set, const std::vector<StageTensor>& members) {
  if (members.empty() || comm_of(set)->info().size() == 1) {
    return;
  }
  auto model = std::make_unique<StageModel>();
  for (const StageTensor& member : members) {
    model->add(member, member.names.front());
  }
  ReducerOptions options = options_;
  // A tied weight's other stage may need this one's gradients before it can finish.
  options.may_launch_early = !set.tied_comm;
  auto reducer = Reducer::create(std::move(model), [comm = comm_of(set)] { return comm; }, options);
  reducer->set_mean(Mean::None);
  reducer->set_sync(false);
  reducer->connect();
  reducers_.push_back({.reducer = std::move(reducer), .set = &set});
}

void StageReducers::drop_untied_parameters() {
  std::erase_if(reducers_, [](const SetReducer& each) { return !each.set->tied_comm; });
  for (const TensorSet& set : parameters_.sets()) {
    std::vector<StageTensor> buffers = set.members;
    std::erase_if(buffers,
                  [&](const StageTensor& used) { return set.tied_comm || !used.is_buffer; });
    add_reducer(set, buffers);
  }
}

void StageReducers::begin_step() {
  for (SetReducer& each : reducers_) {
    each.unfinished = each.set->virtual_stages;
  }
}

void StageReducers::before_last_backward(int virtual_stage) {
  for (SetReducer& each : reducers_) {
    if (each.unfinished.erase(virtual_stage) != 0 && each.unfinished.empty()) {
      each.reducer->set_sync(true);
    }
  }
}

void StageReducers::commit() {
  for (const SetReducer& each : reducers_) {
    each.reducer->set_sync(false);
    each.reducer->check_not_retired();
  }
  step_->commit_all();
}

}  // namespace isograd
