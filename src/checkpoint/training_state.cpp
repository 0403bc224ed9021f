#include "checkpoint/training_state.h"

#include <isograd/error.h>

#include <unordered_map>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "comm/communicator.h"
#include "compat/tensor.h"
#include "gradients/reducer.h"
#include "pipeline/executor.h"
#include "sharding/sharded_param.h"

namespace isograd::checkpoint {
namespace {

const ShardedParam* weights_of(const ModelEntry& entry) {
  return entry.role == ModelEntry::Role::Parameter ? ShardedParam::of(entry.value.toTensor())
                                                   : nullptr;
}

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

std::shared_ptr<Communicator> TrainingState::comm() const {
  if (given_comm) {
    return given_comm;
  }
  if (pipeline) {
    return pipeline->topology().world;
  }
  if (optimizer && optimizer->comm()) {
    return optimizer->comm();
  }
  if (!model) {
    return nullptr;
  }
  for (const ModelEntry& entry : *model) {
    if (const ShardedParam* weights = weights_of(entry)) {
      return weights->comm();
    }
  }
  for (const ModelEntry& entry : *model) {
    if (entry.role == ModelEntry::Role::Parameter) {
      if (auto wrappers = Reducer::comm_of(entry.value.toTensor())) {
        return wrappers;
      }
    }
  }
  return nullptr;
}

ReplicaRanks TrainingState::replica_ranks() const {
  if (pipeline) {
    const PipelineTopology& topology = pipeline->topology();
    return {topology.stage * topology.replicas, topology.replicas};
  }
  const std::shared_ptr<Communicator> used = comm();
  return {0, used ? used->info().size() : 1};
}

std::unordered_map<TensorId, std::pair<std::string, bool>> TrainingState::shared_names() const {
  std::unordered_map<TensorId, std::pair<std::string, bool>> names;
  for (const StageTensor& used :
       pipeline ? pipeline->parameters().all() : std::vector<StageTensor>()) {
    names[id_of(used.tensor)] = {used.names.front(), used.is_first_user};
  }
  return names;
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
    check_same_ranks(used->info(), pipeline->topology().world->info(), "the pipeline");
  }
  if (optimizer && optimizer->comm()) {
    check_same_ranks((pipeline ? pipeline->replicas() : used)->info(), optimizer->comm()->info(),
                     "the optimizer");
  }
  for (const ModelEntry& entry : *model) {
    const std::string place = text("The model's '", entry.name, "'");
    if (const ShardedParam* weights = weights_of(entry)) {
      check_same_ranks(used->info(), weights->comm()->info(), text("'", entry.name, "'"));
      check_storable(weights->own(), place);
    } else if (entry.role != ModelEntry::Role::Value) {
      check_storable(entry.value.toTensor(), place);
    }
  }
}

std::vector<std::vector<std::string>> TrainingState::names_in(
    const std::vector<Optimizer::Group>& groups) const {
  std::unordered_map<TensorId, std::string> entries;
  for (const auto& [tensor, shared] : shared_names()) {
    entries.emplace(tensor, shared.first);
  }
  for (const ModelEntry& entry : *model) {
    if (entry.role != ModelEntry::Role::Value) {
      entries.emplace(id_of(entry.value.toTensor()), entry.name);
    }
  }
  std::vector<std::vector<std::string>> names;
  for (const Optimizer::Group& group : groups) {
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
