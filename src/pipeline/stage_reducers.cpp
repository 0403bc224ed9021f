#include "pipeline/stage_reducers.h"

#include <string>

#include "comm/communicator.h"
#include "gradients/model.h"

namespace isograd {
namespace {

class TensorSetModel final : public Model {
 public:
  explicit TensorSetModel(const TensorSet& set) {
    for (const StageTensor& member : set.members) {
      (member.is_buffer ? tensors_.buffers : tensors_.parameters).push_back(member.tensor);
      (member.is_buffer ? names_.buffers : names_.parameters).push_back(member.names.front());
    }
  }
  [[nodiscard]] ModelLists<at::Tensor> tensors() const override { return tensors_; }
  [[nodiscard]] ModelLists<std::string> names() const override { return names_; }

 private:
  ModelLists<at::Tensor> tensors_;
  ModelLists<std::string> names_;
};

}  // namespace

StageReducers::StageReducers(const StageParameters& parameters, int stages,
                             const PipelineOptions& options) {
  ReducerOptions reducer_options;
  reducer_options.bucket_bytes = options.bucket_bytes;
  reducer_options.overlap = options.overlap;
  reducer_options.check_drift = options.check_drift;
  reducer_options.check_finite = options.check_finite;
  reducer_options.step = step_;

  for (const TensorSet& set : parameters.sets()) {
    const std::shared_ptr<Communicator>& comm =
        set.tied_comm ? set.tied_comm : parameters.description().replicas;
    // Each rank's loss is already divided by the rows of all replicas, so gradients are partial
    // sums.
    const ParamLayout facts{.pipeline = ParamLayout::PipelineStage{stages, set.is_first_user},
                            .replicas = comm,
                            .partial_over = comm};
    for (const StageTensor& member : set.members) {
      layout_entries_.push_back(add_to_layout(member.tensor, facts));
    }
    if (comm->info().size() > 1) {
      // A tied weight's other stage may need this one's gradients before it can finish.
      reducer_options.may_launch_early = !set.tied_comm;
      auto reducer = Reducer::create(
          std::make_unique<TensorSetModel>(set), [comm] { return comm; }, reducer_options);
      reducer->set_mean(Mean::None);
      reducer->set_sync(false);
      reducer->connect();
      reducers_.push_back({.reducer = std::move(reducer), .users = set.virtual_stages});
    }
  }
}

void StageReducers::begin_step() {
  for (SetReducer& each : reducers_) {
    each.unfinished = each.users;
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
