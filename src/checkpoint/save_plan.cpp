#include "checkpoint/save_plan.h"

#include <isograd/error.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/slices.h"
#include "checkpoint/values.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "gradients/param_layout.h"
#include "sharding/partitioner.h"
#include "sharding/sharded_param.h"

namespace isograd::checkpoint {
namespace {

/// A smaller range would cost a reader more than it saves the writers.
constexpr std::int64_t kLeastRangeBytes = std::int64_t{1} << 20;

/// `range` is `rank`'s shard of a tensor with the shape of `parameter`.
WriteItem range_item(const at::Tensor& range, const at::Tensor& parameter, const ShardSpec& spec,
                     int rank, const std::string& key) {
  check_storable(range, key);
  const ShardSpec::Range own = spec.range(rank);
  if (range.numel() != own.size) {
    throw UsageError(text(key, " has ", range.numel(), " elements, but this rank owns ", own.size,
                          " of the parameter's."));
  }
  return {{dtype_of(range.scalar_type()), parameter.sizes().vec(), spec}, range, own.begin};
}

}  // namespace

SavePlan::SavePlan(const TrainingState& training, const c10::IValue& extra, int rank)
    : rank_(rank) {
  training.check();
  training.check_no_half_update();
  replica_ranks_ = training.replica_ranks();
  if (training.model) {
    manifest_.model = add_model(training);
  }
  if (training.optimizer) {
    manifest_.optimizer = add_optimizer(training);
  }
  manifest_.extra = add_value(extra, "extra", 0);
}

void SavePlan::add(const std::string& key, WriteItem item) {
  if (rank_ == replica_ranks_.first || rank_ == item.stored.spec.first) {
    manifest_.tensors[key] = item.stored;
  }
  add_item(items_, key, std::move(item));
}

std::optional<std::string> SavePlan::own_key(const std::string& key,
                                             const std::optional<ParamLayout::DimSplit>& split) {
  if (split && split->comm->info().size() > 1) {
    sliced_[key] = describe_slices(split->dim, split->comm->info().size());
    return slice_key(key, split->comm->info().rank);
  }
  return replica_ranks_.first == replica_ranks_.first_unsplit ? std::optional(key) : std::nullopt;
}

std::optional<ShardSpec> SavePlan::written_spec(const FlatShards& shards) const {
  ShardSpec spec = shards.spec;
  spec.first += replica_ranks_.first;
  return rank_ - replica_ranks_.first < shards.comm->info().size() ? std::optional(spec)
                                                                   : std::nullopt;
}

void SavePlan::add_parameter(const std::string& whole_key, const at::Tensor& parameter) {
  const ParamLayout layout = layout_of(parameter);
  const std::optional<std::string> key = own_key(whole_key, layout.split);
  if (!key) {
    return;
  }
  if (!layout.weights) {
    add_replicated(*key, parameter);
  } else if (const std::optional<ShardSpec> spec = written_spec(*layout.weights)) {
    WriteItem item = range_item(local_weights(parameter), parameter, *spec, rank_, *key);
    // While the weights are gathered, they may have edits that this rank's range lacks.
    const bool is_exact =
        !is_sealed(parameter) && parameter.scalar_type() == stored_dtype(parameter);
    add(*key, is_exact ? WriteItem{item.stored, parameter} : std::move(item));
  }
}

void SavePlan::add_replicated(const std::string& key, const at::Tensor& tensor) {
  add(key, whole_item(tensor, replica_ranks_.first, key));
  replicated_.insert(key);
}

Json SavePlan::add_value(const c10::IValue& value, const std::string& place, int writer) {
  return encode(value, place, [&](const std::string& key, const at::Tensor& tensor) {
    WriteItem item = whole_item(tensor, writer, key);
    if (rank_ == writer) {
      add(key, std::move(item));
    }
  });
}

EncodedFields SavePlan::add_model(const TrainingState& training) {
  const auto pipeline_names = training.pipeline_names();
  EncodedFields fields;
  std::unordered_map<TensorId, std::string> first_names;
  for (const ModelEntry& entry : *training.model) {
    if (entry.is_left_out) {
      if (entry.role != ModelEntry::Role::Value) {
        fields[entry.name] = encode_frozen(full_sizes_of(entry.value.toTensor()));
      }
      continue;
    }
    std::string place = place_in("model", entry.name);
    if (entry.role == ModelEntry::Role::Value) {
      fields[entry.name] = add_value(entry.value, place, replica_ranks_.first_unsplit);
      continue;
    }
    const auto [first, is_new] = first_names.emplace(id_of(entry.value.toTensor()), entry.name);
    const auto name = pipeline_names.find(first->first);
    place = name != pipeline_names.end() ? place_in("model", name->second) : place;
    if (!is_new) {
      fields[entry.name] = fields.at(first->second);
    } else if (training.is_saved_by_earlier_stage(entry.value.toTensor())) {
      fields[entry.name] = encode(entry.value, place, [](const std::string&, const at::Tensor&) {});
    } else if (entry.role == ModelEntry::Role::Buffer) {
      // Buffers may differ between ranks, so they cannot share the writing.
      fields[entry.name] = add_value(entry.value, place, replica_ranks_.first_unsplit);
    } else {
      fields[entry.name] =
          encode(entry.value, place,
                 [&](const std::string& key, const at::Tensor& each) { add_parameter(key, each); });
    }
  }
  return fields;
}

EncodedFields SavePlan::add_state(const Fields& state, const std::string& name,
                                  const at::Tensor& parameter,
                                  const std::optional<ShardSpec>& spec) {
  const std::optional<ParamLayout::DimSplit> split = layout_of(parameter).split;
  const auto store = [&](const std::string& whole_key, const at::Tensor& tensor) {
    const bool is_range = spec && spec->owners() > 1 && tensor.dim() > 0;
    if (split && !is_range && tensor.dim() > 0 && tensor.sizes() != parameter.sizes()) {
      throw UsageError(text(whole_key, " is ", tensor.sizes(), ", so it is no slice of a larger ",
                            "tensor as its ", parameter.sizes(), " parameter is."));
    }
    const std::optional<std::string> key =
        own_key(whole_key, tensor.dim() > 0 ? split : std::nullopt);
    if (!key) {
      return;
    }
    if (!spec) {
      add_replicated(*key, tensor);
    } else {
      add(*key, is_range ? range_item(tensor, parameter, *spec, rank_, *key)
                         : whole_item(tensor, spec->first, *key));
    }
  };
  EncodedFields fields;
  for (const auto& [field, value] : state) {
    fields[field] = encode(value, place_in(place_in("optimizer", name), field), store);
  }
  return fields;
}

SavedOptimizer SavePlan::add_optimizer(const TrainingState& training) {
  const Optimizer& optimizer = *training.optimizer;
  const std::vector<Optimizer::ParamGroup> groups = optimizer.groups();
  const std::vector<std::vector<std::string>> names = training.names_in(groups);
  const std::vector<Fields> states = optimizer.states();

  SavedOptimizer saved{.kind = optimizer.kind()};
  auto state = states.begin();
  for (std::size_t group = 0; group < groups.size(); ++group) {
    saved.groups.emplace_back();
    for (const auto& [setting, value] : groups[group].settings) {
      saved.groups.back().settings[setting] =
          add_value(value, place_in(text("param_groups[", group, "]"), setting), 0);
    }
    for (std::size_t index = 0; index < names[group].size(); ++index, ++state) {
      const at::Tensor& parameter = groups[group].parameters[index];
      if (training.is_saved_by_earlier_stage(parameter)) {
        continue;
      }
      saved.groups.back().parameters.push_back(names[group][index]);
      const std::optional<FlatShards> shards = training.state_shards(parameter);
      const std::optional<ShardSpec> spec = shards ? written_spec(*shards) : std::nullopt;
      if (shards && !spec) {
        continue;
      }
      EncodedFields fields = add_state(*state, names[group][index], parameter, spec);
      if (!fields.empty() && rank_ == (spec ? spec->first : replica_ranks_.first)) {
        saved.states[names[group][index]] = std::move(fields);
      }
    }
  }
  return saved;
}

std::string SavePlan::replicated_checksum() const {
  if (replica_ranks_.count == 1) {
    return {};
  }
  std::string checksums;
  for (const std::string& key : replicated_) {
    checksums += key + block_checksums(items_.at(key));
  }
  return checksum_of(checksums);
}

WriteItems SavePlan::items_for(const Catalog& agreed) const {
  const auto refuse = [](const std::string& key, const std::string& here,
                         const std::string& elsewhere) {
    throw UsageError(text(key, " is ", here, " on this rank, but ", elsewhere,
                          " on another. All ranks must save the same model and optimizer."));
  };
  WriteItems items;
  for (auto [key, item] : items_) {
    const auto found = agreed.find(key);
    if (found == agreed.end()) {
      refuse(key, item.stored.describe(), "missing");
    }
    const StoredTensor& stored = found->second;
    if (stored.dtype != item.stored.dtype || stored.shape != item.stored.shape) {
      refuse(key, item.stored.describe(), stored.describe());
    }
    if (!replicated_.contains(key) && stored.spec != item.stored.spec) {
      refuse(key, "sharded in one way", "in another");
    }
    if (stored.spec.is_owner(rank_)) {
      item.stored = stored;
      items.emplace(key, std::move(item));
    }
  }
  for (const auto& [key, stored] : agreed) {
    if (stored.spec.is_owner(rank_) && !items.contains(key)) {
      refuse(key, "missing", stored.describe());
    }
  }
  return items;
}

void assign_writers(Catalog& catalog, const std::set<std::string>& keys,
                    ReplicaRanks replica_ranks) {
  const int ranks = replica_ranks.count;
  std::vector<std::int64_t> loads(ranks);
  for (const std::string& key : keys) {
    StoredTensor& stored = catalog.at(key);
    ShardSpec& spec = stored.spec;
    const auto writers = std::clamp<std::int64_t>(stored.bytes() / kLeastRangeBytes, 1, ranks);
    spec.shard_size = std::max<std::int64_t>((spec.count + writers - 1) / writers, 1);
    spec.first = least_loaded(loads, spec.owners());
    for (int rank = spec.first; spec.is_owner(rank); ++rank) {
      loads[rank] += spec.range(rank).size * stored.item_bytes();
    }
    spec.first += replica_ranks.first;
  }
}

}  // namespace isograd::checkpoint
