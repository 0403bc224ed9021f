#include "gradients/param_layout.h"

#include <isograd/error.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "base/text.h"
#include "comm/communicator.h"
#include "compat/tensor.h"

namespace isograd {
namespace {

/// A tensor has no field for this that survives `set_data`, so the entries are kept beside it.
struct LayoutTable {
  std::mutex mutex;
  std::unordered_map<TensorId, std::vector<const ParamLayout*>> entries;
  std::atomic<std::uint64_t> revision{0};
};

/// Never destroyed: a wrapper with static storage may outlive it.
LayoutTable& layout_table() {
  static auto* const instance = new LayoutTable;
  return *instance;
}

void merge(ParamLayout& layout, const ParamLayout& newer) {
  const auto overwrite = [](auto& field, const auto& value) { field = value ? value : field; };
  overwrite(layout.split, newer.split);
  overwrite(layout.pipeline, newer.pipeline);
  overwrite(layout.replicas, newer.replicas);
  overwrite(layout.shard_group, newer.shard_group);
  overwrite(layout.partial_over, newer.partial_over);
  layout.reducers.insert(layout.reducers.end(), newer.reducers.begin(), newer.reducers.end());
  layout.states.insert(layout.states.end(), newer.states.begin(), newer.states.end());
}

}  // namespace

ShardSpec::Range FlatShards::own() const {
  return spec.range(comm->info().rank);
}

const FlatShards* ParamLayout::state_of(const Optimizer* optimizer) const {
  const auto found = std::ranges::find(states, optimizer, &decltype(states)::value_type::first);
  return found != states.end() ? &found->second : nullptr;
}

bool ParamLayout::is_primary(const FlatShards* shards) const {
  // A pipeline counts among its own ranks, even if a wrapper has given the layer other replicas.
  const auto& copies = pipeline ? partial_over : shard_group ? shard_group : replicas;
  return (!pipeline || pipeline->is_first_user) &&
         (shards != nullptr || !copies || copies->info().rank == 0);
}

std::vector<std::int64_t> ParamLayout::DimSplit::full_sizes(at::IntArrayRef sizes) const {
  std::vector<std::int64_t> full = sizes.vec();
  full.at(dim) = full_size;
  return full;
}

at::ScalarType stored_dtype(const at::Tensor& parameter) {
  const auto* storage = dynamic_cast<const ShardedStorage*>(storage_owner(parameter));
  return storage != nullptr ? storage->dtype() : parameter.scalar_type();
}

std::string describe_resize(const std::string& name, const ShardSpec& spec,
                            const at::Tensor& parameter) {
  return text(name, " had ", spec.count,
              " elements when the ShardedOptimizer divided it, but has been resized to ",
              parameter.sizes(),
              ". Resize it before you make the optimizer, or make a new optimizer and wrap the "
              "model again.");
}

LayoutEntry add_to_layout(const at::Tensor& parameter, ParamLayout facts) {
  LayoutTable& table = layout_table();
  // The weak reference sees to it that no other tensor gets the parameter's id.
  const auto remove = [&table, id = id_of(parameter),
                       weak = WeakTensor(parameter)](const ParamLayout* old) {
    const std::unique_ptr<const ParamLayout> deleted_after_the_lock(old);
    const std::scoped_lock lock(table.mutex);
    std::vector<const ParamLayout*>& entries = table.entries[id];
    std::erase(entries, old);
    if (entries.empty()) {
      table.entries.erase(id);
    }
    ++table.revision;
  };
  LayoutEntry entry(new ParamLayout(std::move(facts)), remove);
  const std::scoped_lock lock(table.mutex);
  table.entries[id_of(parameter)].push_back(entry.get());
  ++table.revision;
  return entry;
}

ParamLayout layout_of(const at::Tensor& parameter) {
  ParamLayout layout;
  if (const auto* storage = dynamic_cast<const ShardedStorage*>(storage_owner(parameter))) {
    layout.weights = storage->shards();
  }
  LayoutTable& table = layout_table();
  const std::scoped_lock lock(table.mutex);
  if (const auto found = table.entries.find(id_of(parameter)); found != table.entries.end()) {
    for (const ParamLayout* entry : found->second) {
      merge(layout, *entry);
    }
  }
  return layout;
}

std::shared_ptr<Communicator> tensor_ranks_of(std::span<const at::Tensor> parameters) {
  std::shared_ptr<Communicator> found;
  for (const at::Tensor& parameter : parameters) {
    const std::optional<ParamLayout::DimSplit> split = layout_of(parameter).split;
    if (split && found && split->comm->info().members != found->info().members) {
      throw UsageError("The parts of one model must be split over the same tensor-parallel group.");
    }
    found = split && !found ? split->comm : found;
  }
  return found;
}

void refuse_tensor_ranks(std::span<const at::Tensor> parameters, const Communicator& comm,
                         const char* user) {
  const std::shared_ptr<Communicator> tensor = tensor_ranks_of(parameters);
  // The ranks of different jobs cannot be compared here, but `describe_split` shows them later.
  if (tensor && &tensor->job() == &comm.job() &&
      std::ranges::count_if(tensor->info().members, [&](int rank) {
        return std::ranges::count(comm.info().members, rank) > 0;
      }) > 1) {
    throw UsageError(text(user, " has ", rank_list(comm.info().members), ", but ",
                          rank_list(tensor->info().members),
                          " have different slices of a tensor-parallel model. Give it a group of "
                          "ranks with the same slices, such as mesh[\"data\"]."));
  }
}

std::string describe_split(const at::Tensor& parameter) {
  const std::optional<ParamLayout::DimSplit> split = layout_of(parameter).split;
  return split ? text(", the slice of tensor-parallel rank ", split->comm->info().rank) : "";
}

std::uint64_t layout_revision() {
  return layout_table().revision;
}

}  // namespace isograd
