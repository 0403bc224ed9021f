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

std::vector<at::Tensor> parameters_of(const TrainingState& training) {
  std::vector<at::Tensor> parameters;
  for (const ModelEntry& entry : training.model.value_or(std::vector<ModelEntry>())) {
    if (entry.role == ModelEntry::Role::Parameter) {
      parameters.push_back(entry.value.toTensor());
    }
  }
  return parameters;
}

/// The layout of a parameter under hybrid sharding, or an empty one.
ParamLayout hybrid_layout(const TrainingState& training) {
  for (const at::Tensor& parameter : parameters_of(training)) {
    if (ParamLayout layout = layout_of(parameter); layout.shard_group) {
      return layout;
    }
  }
  return {};
}

/// The ranks that have this one's slices of the model, or null if no other does.
std::shared_ptr<Communicator> data_comm(const TrainingState& training) {
  if (training.pipeline) {
    return training.pipeline->world;
  }
  if (const ParamLayout hybrid = hybrid_layout(training); hybrid.shard_group) {
    return hybrid.replicas;
  }
  if (training.optimizer && training.optimizer->comm()) {
    return training.optimizer->comm();
  }
  const std::vector<at::Tensor> parameters = parameters_of(training);
  for (const at::Tensor& parameter : parameters) {
    if (const std::optional<FlatShards> weights = layout_of(parameter).weights) {
      return weights->comm;
    }
  }
  for (const at::Tensor& parameter : parameters) {
    if (auto wrapper_comm = Reducer::comm_of(parameter)) {
      return wrapper_comm;
    }
  }
  return nullptr;
}

/// Collective. The ranks of `data_comm` for one tensor rank after another. So the owners of a
/// sharded tensor are consecutive, as the format needs.
std::shared_ptr<Communicator> grid_comm(const TrainingState& training) {
  if (training.pipeline) {
    return training.pipeline->everyone;
  }
  std::shared_ptr<Communicator> tensor = tensor_ranks_of(parameters_of(training));
  std::shared_ptr<Communicator> data = data_comm(training);
  if (!data && training.given_comm) {
    // It may be the data-parallel group of another library's wrapper, or span the tensor ranks too.
    data = training.given_comm->split(tensor->info().rank, 0);
  }
  return !data ? tensor : !tensor ? data : data->grid_with(tensor);
}

}  // namespace

std::vector<std::int64_t> full_sizes_of(const at::Tensor& tensor) {
  const std::optional<ParamLayout::DimSplit> split = layout_of(tensor).split;
  return split ? split->full_sizes(tensor.sizes()) : tensor.sizes().vec();
}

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
  if (!known_comm) {
    Step::automatic()->await_failed_passes();
    known_comm = is_on_grid() ? grid_comm(*this) : given_comm ? given_comm : data_comm(*this);
  }
  return known_comm;
}

int TrainingState::tensor_size() const {
  if (pipeline) {
    return pipeline->everyone->info().size() / pipeline->world->info().size();
  }
  const std::shared_ptr<Communicator> tensor = tensor_ranks_of(parameters_of(*this));
  return tensor ? tensor->info().size() : 1;
}

bool TrainingState::is_on_grid() const {
  return tensor_size() > 1 || hybrid_layout(*this).shard_group;
}

ReplicaRanks TrainingState::replica_ranks() const {
  const std::shared_ptr<Communicator> used = comm();
  if (!used) {
    return {};
  }
  const int row = used->info().size() / tensor_size();
  const int in_row = pipeline ? pipeline->first_rank : 0;
  return {(used->info().rank / row * row) + in_row,
          pipeline ? pipeline->replicas->info().size() : row, in_row};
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

std::optional<FlatShards> TrainingState::state_shards(const at::Tensor& parameter) const {
  const ParamLayout layout = layout_of(parameter);
  const FlatShards* shards = layout.state_of(optimizer.get());
  return shards != nullptr ? std::optional(*shards) : std::nullopt;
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
  // The ranks among which the weights and the optimizer must be sharded, if they are.
  std::shared_ptr<Communicator> owners = comm();
  if (is_on_grid() && !is_alone) {
    const int size = owners->info().size();
    if (given_comm && given_comm->info().size() != size &&
        given_comm->info().size() != size / tensor_size()) {
      throw UsageError(text("The checkpoint's group has ", given_comm->info().size(),
                            " ranks, but ", size,
                            " hold parts of the model. Leave the group out."));
    }
    const std::shared_ptr<Communicator> shard_group = hybrid_layout(*this).shard_group;
    owners = shard_group ? shard_group : data_comm(*this);
  } else if (pipeline) {
    check_same_ranks(owners->info(), pipeline->world->info(), "the pipeline");
  }
  owners = pipeline ? pipeline->replicas : owners;
  if (optimizer && optimizer->comm()) {
    check_same_ranks(owners->info(), optimizer->comm()->info(), "the optimizer");
  }
  for (const ModelEntry& entry : *model) {
    if (entry.is_left_out) {
      continue;
    }
    const std::string place = text("The model's '", entry.name, "'");
    if (const std::optional<FlatShards> weights = entry.weight_shards()) {
      if (!is_alone) {
        check_same_ranks(owners->info(), weights->comm->info(), text("'", entry.name, "'"));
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
