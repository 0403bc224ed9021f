#include "checkpoint/load.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <isograd/error.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/text.h"
#include "checkpoint/background_save.h"
#include "checkpoint/folder.h"
#include "checkpoint/load_source.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"
#include "checkpoint/rescue.h"
#include "checkpoint/state_keeper.h"
#include "checkpoint/values.h"
#include "comm/signature.h"
#include "compat/tensor.h"
#include "gradients/param_layout.h"
#include "sharding/sharded_param.h"

namespace isograd::checkpoint {
namespace {

/// The checkpoint does not fit the model or the optimizer. The message is a clause, which `load`
/// completes.
class Incompatible : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Where a stored tensor goes: into `memory`, which is the model's `entry`, or this rank's range of
/// it from the element `begin` on.
struct LoadTarget {
  std::string key;
  at::Tensor entry;
  at::Tensor memory;
  std::int64_t begin = 0;
  /// Set if `entry` is only a slice of the stored tensor.
  std::optional<SliceRuns> slice;
};

std::optional<SliceRuns> slice_of(const at::Tensor& parameter) {
  const std::optional<ParamLayout::DimSplit> split = layout_of(parameter).split;
  return split ? std::optional(SliceRuns::of(full_sizes_of(parameter), split->dim, split->offset,
                                             parameter.size(split->dim)))
               : std::nullopt;
}

/// All of an optimizer that a checkpoint restores.
struct OptimizerContents {
  std::vector<Fields> settings;
  std::vector<Fields> states;

  static OptimizerContents of(const Optimizer& optimizer) {
    OptimizerContents contents{.states = optimizer.states()};
    for (Optimizer::ParamGroup& group : optimizer.groups()) {
      contents.settings.push_back(std::move(group.settings));
    }
    // Master weights are copied, since they are the one field that `set_states` overwrites in
    // place.
    for (Fields& state : contents.states) {
      if (const auto master = state.find(kMasterWeights); master != state.end()) {
        master->second = master->second.toTensor().to(at::kCPU, false, /*copy=*/true);
      }
    }
    return contents;
  }

  void apply_to(Optimizer& optimizer) && {
    for (std::size_t group = 0; group < settings.size(); ++group) {
      optimizer.set_settings(group, settings[group]);
    }
    optimizer.set_states(std::move(states));
  }
};

std::string some_of(const std::set<std::string>& names) {
  return text("'", *names.begin(), "'",
              names.size() > 1 ? text(" and ", names.size() - 1, " more") : "");
}

void check_same_names(const std::set<std::string>& saved, const std::set<std::string>& own,
                      const std::string& owner) {
  std::set<std::string> only_saved;
  std::set<std::string> only_own;
  std::ranges::set_difference(saved, own, std::inserter(only_saved, only_saved.end()));
  std::ranges::set_difference(own, saved, std::inserter(only_own, only_own.end()));
  std::string clause;
  if (!only_own.empty()) {
    clause = text(owner, " has ", some_of(only_own), ", which the saved one lacks");
  }
  if (!only_saved.empty()) {
    clause += text(clause.empty() ? owner : ", and", " lacks ", some_of(only_saved),
                   ", which the saved one has");
  }
  if (!clause.empty()) {
    throw Incompatible(clause);
  }
}

bool converts(at::ScalarType from, at::ScalarType to) {
  return from == to || (at::isFloatingType(from) && at::isFloatingType(to)) ||
         (at::isComplexType(from) && at::isComplexType(to));
}

/// Null if the entry was not saved as a tensor.
const StoredTensor* stored_for(const ModelEntry& entry, const Manifest& manifest) {
  const std::string* key = key_in(manifest.model->at(entry.name));
  return key != nullptr ? &manifest.tensors.at(*key) : nullptr;
}

[[noreturn]] void throw_misfit(const ModelEntry& entry, const Manifest& manifest) {
  const at::Tensor& tensor = entry.value.toTensor();
  const StoredTensor* stored = stored_for(entry, manifest);
  throw Incompatible(
      text("'", entry.name, "' is ", c10::IntArrayRef(full_sizes_of(tensor)), " ",
           name_of(tensor.scalar_type()), " in the model, but was saved as ",
           stored != nullptr ? stored->describe() : "something other than a tensor"));
}

void check_frozen(const ModelEntry& entry, const Json& encoded) {
  if (entry.role == ModelEntry::Role::Value ||
      encoded != encode_frozen(full_sizes_of(entry.value.toTensor()))) {
    throw Incompatible(text("'", entry.name, "' was left out as a frozen weight of shape ",
                            encoded.front(), ", which the model's is not"));
  }
  if (entry.value.toTensor().is_meta()) {
    throw Incompatible(text("'", entry.name,
                            "' was left out as a frozen weight, and the model has it on the meta "
                            "device. Give the model its frozen weights first"));
  }
}

/// `nullopt` for a buffer that was saved with another shape.
std::optional<LoadTarget> target_for(const ModelEntry& entry, const Manifest& manifest) {
  const at::Tensor& tensor = entry.value.toTensor();
  const StoredTensor* stored = stored_for(entry, manifest);
  if (stored == nullptr || !converts(stored->dtype->type, tensor.scalar_type())) {
    throw_misfit(entry, manifest);
  }
  if (full_sizes_of(tensor) != stored->shape) {
    if (entry.role != ModelEntry::Role::Buffer) {
      throw_misfit(entry, manifest);
    }
    return std::nullopt;
  }
  const std::string& key = *key_in(manifest.model->at(entry.name));
  if (const std::optional<FlatShards> weights = layout_of(tensor).weights) {
    return LoadTarget{key, tensor, local_weights_to_write(tensor), weights->own().begin,
                      slice_of(tensor)};
  }
  if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    throw Incompatible(text("the elements of the model's '", entry.name, "' share their memory"));
  }
  return LoadTarget{key, tensor, tensor, 0, slice_of(tensor)};
}

/// Collective. The names of all stages on rank 0, and none on the others.
std::set<std::string> names_of_all_stages(const CheckpointRanks& ranks,
                                          const TrainingState& training) {
  std::set<std::string> names;
  for (const std::string& report : ranks.gather([&] {
         return Json(c10::fmap(*training.model, [](const ModelEntry& entry) { return entry.name; }))
             .dump();
       })) {
    names.merge(parse_json(report).get<std::set<std::string>>());
  }
  return names;
}

/// Matches the model's entries with the checkpoint's, and has `reader` fill `loaded` with the extra
/// state and the resized buffers. `elsewhere` has the names of the entries on other stages. It is
/// `nullopt` on a rank that does not know them, which then ignores the saved names that it lacks.
std::vector<LoadTarget> fit_model(const std::vector<ModelEntry>& entries,
                                  const std::optional<std::set<std::string>>& elsewhere,
                                  Reader& reader, Loaded& loaded) {
  const Manifest& manifest = reader.manifest();
  if (!manifest.model) {
    throw Incompatible("it was saved without a model");
  }
  std::set<std::string> saved;
  std::set<std::string> own = elsewhere.value_or(saved);
  for (const ModelEntry& entry : entries) {
    own.insert(entry.name);
  }
  for (const auto& [name, value] : *manifest.model) {
    if (elsewhere || own.contains(name)) {
      saved.insert(name);
    }
  }
  check_same_names(saved, own, "the model");

  std::vector<LoadTarget> targets;
  std::unordered_map<TensorId, std::string> first_names;
  for (const ModelEntry& entry : entries) {
    const Json& encoded = manifest.model->at(entry.name);
    if (entry.is_left_out) {
      check_frozen(entry, encoded);
      loaded.left_out.push_back(entry.value.toTensor());
    }
    if (entry.role == ModelEntry::Role::Value) {
      loaded.values[entry.name] = reader.value(encoded);
      continue;
    }
    const auto [first, is_new] = first_names.emplace(id_of(entry.value.toTensor()), entry.name);
    if (!is_new && encoded != manifest.model->at(first->second)) {
      throw Incompatible(text("the model ties '", entry.name, "' to '", first->second,
                              "', but they were saved as two tensors"));
    }
    if (!is_new || entry.is_left_out) {
      continue;
    }
    if (std::optional<LoadTarget> target = target_for(entry, manifest)) {
      targets.push_back(std::move(*target));
    } else {
      loaded.resized[entry.name] = reader.value(encoded);
    }
  }
  return targets;
}

/// The model is shown the buffers' values too, so this runs `reader`.
void check_resized(const std::vector<ModelEntry>& entries, const Fields& resized,
                   ResizeCheck check_resize, Reader& reader) {
  if (resized.empty()) {
    return;
  }
  reader.run();
  if (const std::optional<std::string> refused = check_resize(resized)) {
    throw_misfit(*std::ranges::find(entries, *refused, &ModelEntry::name), reader.manifest());
  }
}

/// This rank's state for `parameter`, in the form that `Optimizer::set_states` takes. Its tensors
/// are filled when `reader` runs.
Fields request_state(const EncodedFields& saved, const at::Tensor& parameter,
                     const std::optional<FlatShards>& shards, Reader& reader) {
  const bool in_ranges = shards && shards->spec.owners() > 1;
  const std::optional<SliceRuns> slice = slice_of(parameter);
  const auto fetch = [&](const std::string& key) {
    const StoredTensor& stored = reader.manifest().tensors.at(key);
    const bool like_parameter = full_sizes_of(parameter) == stored.shape;
    if ((in_ranges || slice) && !like_parameter && !stored.shape.empty()) {
      throw Incompatible(text(key, " is ", stored.describe(), ", which cannot be divided as its ",
                              parameter.sizes(), " parameter is"));
    }
    if (!like_parameter) {
      return reader.tensor(key);
    }
    const ShardSpec::Range range =
        in_ranges ? shards->own() : ShardSpec::Range{0, parameter.numel()};
    // Fused kernels need the state to have the parameter's strides.
    at::Tensor tensor =
        in_ranges ? at::empty({range.size}, stored.dtype->type)
        : parameter.is_non_overlapping_and_dense()
            ? at::empty_strided(parameter.sizes(), parameter.strides(), stored.dtype->type)
            : at::empty(parameter.sizes(), stored.dtype->type);
    reader.request(key, range.begin, tensor, slice);
    return tensor;
  };
  Fields state;
  if (!shards || shards->spec.is_owner(shards->comm->info().rank)) {
    for (const auto& [field, encoded] : saved) {
      state[field] = decode(encoded, fetch);
    }
  }
  return state;
}

/// Matches the optimizer with the saved one, and requests its state. Comes after `fit_model`.
OptimizerContents fit_optimizer(const TrainingState& training, Reader& reader) {
  if (!reader.manifest().optimizer) {
    throw Incompatible("it was saved without an optimizer");
  }
  const SavedOptimizer& saved = *reader.manifest().optimizer;
  const Optimizer& optimizer = *training.optimizer;
  const std::vector<Optimizer::ParamGroup> groups = optimizer.groups();
  if (saved.kind != optimizer.kind()) {
    throw Incompatible(
        text("the optimizer is ", optimizer.kind(), ", but the saved one is ", saved.kind));
  }
  if (saved.groups.size() != groups.size()) {
    throw Incompatible(text("the number of parameter groups is ", groups.size(),
                            ", but was saved as ", saved.groups.size()));
  }
  const std::vector<std::vector<std::string>> names = training.names_in(groups);
  std::unordered_map<std::string, TensorId> tensors;
  for (const ModelEntry& entry : *training.model) {
    tensors[entry.name] = entry.value.isTensor() ? id_of(entry.value.toTensor()) : nullptr;
  }

  OptimizerContents contents;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    // A tied parameter may have been saved under another of its names.
    std::unordered_map<TensorId, std::string> saved_names;
    std::vector<std::string> members = saved.groups[group].parameters;
    std::erase_if(members,
                  [&](const auto& name) { return training.pipeline && !tensors.contains(name); });
    for (const std::string& name : members) {
      saved_names.emplace(tensors[name], name);
    }
    std::vector<std::string> own;
    for (const std::string& name : names[group]) {
      own.push_back(saved_names.emplace(tensors[name], name).first->second);
    }
    check_same_names({members.begin(), members.end()}, {own.begin(), own.end()},
                     text("the optimizer's group ", group));

    Fields& settings = contents.settings.emplace_back();
    for (const auto& [setting, encoded] : saved.groups[group].settings) {
      settings[setting] = reader.value(encoded);
    }
    for (std::size_t index = 0; index < own.size(); ++index) {
      const at::Tensor& parameter = groups[group].parameters[index];
      const auto state = saved.states.find(own[index]);
      contents.states.push_back(
          request_state(state != saved.states.end() ? state->second : EncodedFields(), parameter,
                        training.state_shards(parameter), reader));
    }
  }
  return contents;
}

/// An optimizer may refuse its state on some ranks only. All ranks then go back to their former
/// state.
void restore_optimizer(const CheckpointRanks& ranks, Optimizer* optimizer,
                       OptimizerContents contents, const Path& folder) {
  std::optional<OptimizerContents> before;
  try {
    ranks.on_all([&] {
      if (optimizer == nullptr) {
        return;
      }
      before = OptimizerContents::of(*optimizer);
      try {
        std::move(contents).apply_to(*optimizer);
      } catch (const std::exception& error) {
        throw UsageError(
            text(manifest_file(folder), " does not fit the optimizer: ", error.what()));
      }
    });
  } catch (...) {
    if (before) {
      std::move(*before).apply_to(*optimizer);
    }
    throw;
  }
}

void overwrite(const std::vector<LoadTarget>& targets, Reader& reader, const std::string& action) {
  for (const LoadTarget& target : targets) {
    reader.request(target.key, target.begin, target.memory, target.slice);
    if (!target.entry.is_inference()) {
      bump_version(target.entry);
    }
  }
  try {
    reader.run(action);
  } catch (const Error& error) {
    throw Error(text(error.what(), " It was whole a moment ago, so the model is partly loaded."));
  }
}

}  // namespace

Loaded load(const Path& path, TrainingState training, ResizeCheck check_resize) {
  if (const std::shared_ptr<StateKeeper> keeper = std::exchange(training.keeper, nullptr)) {
    return keeper->load(path, std::move(training), check_resize);
  }
  BackgroundSave::await_latest();
  go_alone_if_job_failed(training, SaveOrLoad::Load);
  const CheckpointRanks ranks(training.comm(), SaveOrLoad::Load);
  LoadSource source(ranks, path);

  std::optional<std::set<std::string>> elsewhere =
      training.pipeline ? names_of_all_stages(ranks, training) : std::set<std::string>();
  if (training.pipeline && ranks.rank() != 0) {
    elsewhere.reset();
  }

  Loaded loaded;
  std::vector<LoadTarget> targets;
  OptimizerContents contents;
  ranks.on_all([&] {
    source.open(training);
    Reader& reader = source.reader();
    const Manifest& manifest = reader.manifest();
    if (elsewhere && !source.is_checkpoint()) {
      // Only the stage that has a name knows whether it is tied to one that the files have.
      std::erase_if(*elsewhere, [&](const auto& name) { return !manifest.model->contains(name); });
    }
    try {
      if (training.model) {
        targets = fit_model(*training.model, elsewhere, reader, loaded);
        check_resized(*training.model, loaded.resized, check_resize, reader);
      }
      if (training.optimizer) {
        contents = fit_optimizer(training, reader);
      }
    } catch (const Incompatible& reason) {
      source.throw_misfit(reason.what());
    }
    loaded.extra = reader.value(manifest.extra);
    loaded.has_optimizer = manifest.optimizer.has_value();
    // This pass only verifies the weights, so that a damaged file changes nothing. Reading them
    // again later avoids keeping a second copy in memory.
    for (const LoadTarget& target : targets) {
      reader.request(target.key, target.slice, {target.begin, target.memory.numel()}, nullptr);
    }
    reader.run(ranks.rank() == 0 ? "reading" : "");
  });

  restore_optimizer(ranks, training.optimizer.get(), std::move(contents), source.path());
  ranks.on_all([&] { overwrite(targets, source.reader(), ranks.rank() == 0 ? "loading" : ""); });
  return loaded;
}

}  // namespace isograd::checkpoint
