#include "checkpoint/training_state.h"

#include <isograd/error.h>

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "comm/communicator.h"
#include "compat/tensor.h"
#include "gradients/param_layout.h"
#include "gradients/reducer.h"
#include "sharding/half_updated.h"
#include "sharding/sharded_param.h"

namespace isograd::checkpoint {
namespace {

void check_same_ranks(const GroupInfo& used, const GroupInfo& sharded, const std::string& what) {
  // Process groups of other backends have a job each, so only their numbering can be compared.
  if (used.job == sharded.job ? used.members != sharded.members
                              : used.rank != sharded.rank || used.size() != sharded.size()) {
    throw UsageError(text("The checkpoint's group has ", rank_list(used.members), ", but ", what,
                          " is sharded over ", rank_list(sharded.members),
                          ". They must be the same ranks in the same order."));
  }
}

}  // namespace

bool ModelEntry::is_frozen() const {
  return role == Role::Parameter && value.toTensor().defined() && !value.toTensor().requires_grad();
}

std::optional<FlatShards> ModelEntry::weight_shards() const {
  return role == Role::Parameter ? layout_of(value.toTensor()).weights : std::nullopt;
}

void TrainingState::leave_out(const std::function<bool(const ModelEntry&)>& condition) {
  if (model) {
    for (ModelEntry& entry : *model) {
      entry.is_left_out = condition(entry);
    }
  }
}

std::shared_ptr<Communicator> TrainingState::comm() const {
  if (is_alone) {
    return nullptr;
  }
  if (given_comm) {
    return given_comm;
  }
  if (pipeline) {
    return pipeline->world;
  }
  if (optimizer && optimizer->comm()) {
    return optimizer->comm();
  }
  if (!model) {
    return nullptr;
  }
  for (const ModelEntry& entry : *model) {
    if (const std::optional<FlatShards> weights = entry.weight_shards()) {
      return weights->comm;
    }
  }
  for (const ModelEntry& entry : *model) {
    if (entry.role == ModelEntry::Role::Parameter) {
      if (auto wrapper_comm = Reducer::comm_of(entry.value.toTensor())) {
        return wrapper_comm;
      }
    }
  }
  return nullptr;
}

ReplicaRanks TrainingState::replica_ranks() const {
  if (pipeline) {
    return {pipeline->first_rank, pipeline->replicas->info().size()};
  }
  const std::shared_ptr<Communicator> used = comm();
  return {0, used ? used->info().size() : 1};
}

std::unordered_map<TensorId, std::string> TrainingState::pipeline_names() const {
  std::unordered_map<TensorId, std::string> names;
  if (pipeline) {
    for (const StageTensor& used : pipeline->tensors) {
      names[id_of(used.tensor)] = used.names.front();
    }
  }
  return names;
}

bool TrainingState::is_saved_by_earlier_stage(const at::Tensor& tensor) const {
  // The tensor's layout will not do: it tells of the newest pipeline that has the tensor, which may
  // not be the one that is saved.
  return pipeline && std::ranges::any_of(pipeline->tensors, [&](const StageTensor& used) {
           return !used.is_first_user && used.tensor.is_same(tensor);
         });
}

std::optional<ShardSpec> TrainingState::state_shards(const at::Tensor& parameter) const {
  const ParamLayout layout = layout_of(parameter);
  const FlatShards* shards = layout.state_of(optimizer.get());
  return shards != nullptr ? std::optional(shards->spec) : std::nullopt;
}

void TrainingState::check() const {
  if (failure) {
    std::rethrow_exception(failure);
  }
  if (!model) {
    if (optimizer) {
      throw UsageError(
          "An optimizer's state is kept by the names of its parameters. Give the model "
          "too.");
    }
    return;
  }
  const std::shared_ptr<Communicator> used = comm();
  if (pipeline) {
    check_same_ranks(used->info(), pipeline->world->info(), "the pipeline");
  }
  if (optimizer && optimizer->comm()) {
    check_same_ranks((pipeline ? pipeline->replicas : used)->info(), optimizer->comm()->info(),
                     "the optimizer");
  }
  for (const ModelEntry& entry : *model) {
    if (entry.is_left_out) {
      continue;
    }
    const std::string place = text("The model's '", entry.name, "'");
    if (const std::optional<FlatShards> weights = entry.weight_shards()) {
      if (!is_alone) {
        check_same_ranks(used->info(), weights->comm->info(), text("'", entry.name, "'"));
      }
      check_storable(local_weights(entry.value.toTensor()), place);
    } else if (entry.role != ModelEntry::Role::Value) {
      check_storable(entry.value.toTensor(), place);
    }
  }
}

void TrainingState::check_no_half_update() const {
  for (const ModelEntry& entry : model.value_or(std::vector<ModelEntry>())) {
    if (entry.role == ModelEntry::Role::Parameter && is_half_updated(entry.value.toTensor())) {
      throw UsageError(text("The sharded optimizer's step() failed while it updated '", entry.name,
                            "', so the model may be partly old and partly new, and cannot be "
                            "saved. Load the last checkpoint."));
    }
  }
}

std::vector<std::vector<std::string>> TrainingState::names_in(
    const std::vector<Optimizer::ParamGroup>& groups) const {
  std::unordered_map<TensorId, std::string> entries = pipeline_names();
  for (const ModelEntry& entry : *model) {
    if (entry.role != ModelEntry::Role::Value) {
      entries.emplace(id_of(entry.value.toTensor()), entry.name);
    }
  }
  std::vector<std::vector<std::string>> names;
  for (const Optimizer::ParamGroup& group : groups) {
    names.emplace_back();
    for (const at::Tensor& parameter : group.parameters) {
      const auto found = entries.find(id_of(parameter));
      if (found == entries.end()) {
        throw UsageError(text("Parameter ", names.back().size(), " of the optimizer's group ",
                              names.size() - 1, ", of shape ", parameter.sizes(),
                              ", is not in the model. Give a module that holds all of them."));
      }
      names.back().push_back(found->second);
    }
  }
  return names;
}

}  // namespace isograd::checkpoint
