#include "gradients/param_layout.h"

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
  const auto& copies = shards != nullptr ? shards->replicas : pipeline ? partial_over : replicas;
  return (!pipeline || pipeline->is_first_user) && (!copies || copies->info().rank == 0);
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
  // The entry keeps the parameter alive, so that no other tensor can get its id.
  LayoutEntry entry(new ParamLayout(std::move(facts)), [&table, parameter](const ParamLayout* old) {
    const std::unique_ptr<const ParamLayout> deleted_after_the_lock(old);
    const std::scoped_lock lock(table.mutex);
    std::vector<const ParamLayout*>& entries = table.entries[id_of(parameter)];
    std::erase(entries, old);
    if (entries.empty()) {
      table.entries.erase(id_of(parameter));
    }
    ++table.revision;
  });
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

std::uint64_t layout_revision() {
  return layout_table().revision;
}

}  // namespace isograd
