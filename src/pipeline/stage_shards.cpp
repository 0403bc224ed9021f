#include "pipeline/stage_shards.h"

#include <isograd/error.h>

#include <map>
#include <set>

#include "gradients/gradient_accessor.h"
#include "job/job.h"
#include "pipeline/stage_model.h"
#include "sharding/sharded_optimizer_impl.h"
#include "sharding/sharded_param.h"

namespace isograd {

namespace {

/// The parameters that no other stage uses, under all of their names.
std::unique_ptr<StageModel> untied_part(const StageParameters& parameters) {
  std::set<TensorId> tied;
  for (const TensorSet& set : parameters.sets()) {
    for (const StageTensor& member : set.tied_comm ? set.members : std::vector<StageTensor>()) {
      tied.insert(id_of(member.tensor));
    }
  }
  auto model = std::make_unique<StageModel>();
  for (const StageTensor& used : parameters.all()) {
    if (!used.is_buffer && !tied.contains(id_of(used.tensor))) {
      std::ranges::for_each(used.names, [&](const auto& name) { model->add(used, name); });
    }
  }
  return model;
}

}  // namespace

void StageShards::check(const StageParameters& parameters,
                        const std::shared_ptr<ShardedOptimizerImpl>& optimizer,
                        const std::vector<UnitSpec>& units) {
  const GroupInfo& replicas = parameters.description().replicas->info();
  const GroupInfo& owners = optimizer->comm()->info();
  // Process groups of other backends have a job each, so only their sizes can be compared.
  if (owners.job == replicas.job ? owners.members != replicas.members
                                 : owners.size() != replicas.size()) {
    throw UsageError("Make the ShardedOptimizer with the pipeline's data_group.");
  }
  if (const auto model = untied_part(parameters); !model->tensors().parameters.empty()) {
    check_shardable(*model, {optimizer}, units, {});
  }
}

StageShards::StageShards(const StageParameters& parameters,
                         const std::shared_ptr<ShardedOptimizerImpl>& optimizer,
                         const std::vector<UnitSpec>& units, std::int64_t keep_bytes,
                         const PipelineOptions& options) {
  std::unique_ptr<StageModel> model = untied_part(parameters);
  if (model->tensors().parameters.empty()) {
    return;
  }
  std::int64_t stage_bytes = 0;
  for (const at::Tensor& parameter : model->distinct_parameters()) {
    stage_bytes += static_cast<std::int64_t>(parameter.nbytes());
  }
  streams_ = stage_bytes > keep_bytes;

  ReducerOptions reducer_options =
      reducer_options_of(options, std::make_shared<Step>(Step::Trigger::Request));
  reducer_options.share_initial_parameters = false;
  reducer_ = shard_model(std::move(model), {optimizer}, units, reducer_options);
  reducer_->set_mean(Mean::None);
  reducer_->set_sync(streams_);

  std::map<std::size_t, std::int64_t> unit_bytes;
  for (const at::Tensor& parameter : reducer_->parameters()) {
    if (const ShardedParam::Anchor* anchor = ShardedParam::anchor_of(parameter)) {
      unsharder_ = anchor->unsharder;
      unit_bytes[anchor->unit] += static_cast<std::int64_t>(parameter.nbytes());
    }
  }
  for (const auto& [unit, bytes] : unit_bytes) {
    if (bytes <= keep_bytes) {
      keep_bytes -= bytes;
      kept_.emplace_back(unsharder_, unit);
    }
  }
  keeps_all_units_ = kept_.size() == unit_bytes.size();
  if (keeps_all_units_) {
    reducer_->set_gate(nullptr);
  }
}

void StageShards::gather_kept() {
  kept_scope_.emplace(kept_, Unsharder::Purpose::Call);
}

std::exception_ptr StageShards::serve(After work) {
  std::exception_ptr failure;
  for (bool is_needed = work == After::Action ? !keeps_all_units_ : !kept_.empty(); is_needed;) {
    try {
      is_needed = unsharder_->shadow() != Shadowed::Nothing;
    } catch (const std::exception&) {
      unsharder_->comm().job().status().check();
      failure = failure ? failure : std::current_exception();
    }
  }
  return failure;
}

void StageShards::begin_backward(bool is_last) {
  if (!reducer_) {
    return;
  }
  if (!streams_) {
    reducer_->set_sync(is_last);
    return;
  }
  for (const at::Tensor& parameter : reducer_->parameters()) {
    if (parameter.grad().defined() && !GradientAccessor(parameter).first_own_element()) {
      summed_.emplace_back(parameter, GradientAccessor(parameter).take());
    }
  }
  // Before the pass, since a rank that only serves sends buckets too.
  Step::begin_sync(*reducer_, Attendance::Running);
}

void StageShards::end_backward() {
  if (streams_) {
    Step::commit(*reducer_);
    for (auto& [parameter, earlier] : std::exchange(summed_, {})) {
      GradientAccessor(parameter).accumulate(std::move(earlier));
    }
  }
}

void StageShards::commit() {
  if (reducer_ && !streams_) {
    reducer_->set_sync(false);
    reducer_->check_not_retired();
    Step::commit(*reducer_);
  }
}

}  // namespace isograd
