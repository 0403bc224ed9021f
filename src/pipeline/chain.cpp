#include "pipeline/chain.h"

#include <isograd/error.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "compat/tensor.h"

namespace isograd {

std::vector<std::int64_t> weigh(const std::vector<std::optional<LayerTensors>>& layers) {
  std::vector<std::int64_t> weights(layers.size(), 1);
  if (std::ranges::all_of(layers, &std::optional<LayerTensors>::has_value)) {
    for (std::size_t index = 0; index < layers.size(); ++index) {
      std::unordered_set<TensorId> seen;
      for (const at::Tensor& parameter : layers[index]->tensors.parameters) {
        weights[index] += seen.insert(id_of(parameter)).second ? parameter.numel() : 0;
      }
    }
  }
  return weights;
}

std::vector<StageTensor> stage_tensors_of(const std::vector<std::optional<LayerTensors>>& layers,
                                          const std::vector<int>& virtual_stages,
                                          const PipelineTopology& topology) {
  std::vector<StageTensor> found;
  std::unordered_map<TensorId, std::size_t> indices;
  const auto add = [&](const at::Tensor& tensor, const std::string& name, bool is_buffer,
                       int virtual_stage) {
    const auto [index, is_new] = indices.emplace(id_of(tensor), found.size());
    StageTensor& used =
        is_new ? found.emplace_back(StageTensor{tensor, is_buffer}) : found[index->second];
    if (std::ranges::find(used.names, name) == used.names.end()) {
      used.names.push_back(name);
    }
    if (topology.stage_of(virtual_stage) == topology.stage) {
      used.virtual_stages.insert(virtual_stage);
    }
  };
  // Layers from factories come last, so that a tied tensor's first name is one that all ranks know.
  for (const bool local : {false, true}) {
    const std::size_t known = found.size();
    for (std::size_t index = 0; index < layers.size(); ++index) {
      if (!layers[index] || layers[index]->is_local != local) {
        continue;
      }
      const auto& [tensors, names, is_local, borrowed] = *layers[index];
      for (std::size_t each = 0; each < tensors.parameters.size(); ++each) {
        add(tensors.parameters[each], names.parameters[each], false, virtual_stages[index]);
      }
      for (std::size_t each = 0; each < tensors.buffers.size(); ++each) {
        add(tensors.buffers[each], names.buffers[each], true, virtual_stages[index]);
      }
      for (const at::Tensor& parameter : borrowed) {
        if (const std::size_t at = indices.at(id_of(parameter)); at >= known) {
          throw UsageError(
              text("A factory has not made ", found[at].names.back(),
                   " itself, so other stages may use it unseen. Give one layer that has "
                   "it as a module, which all ranks see."));
        }
      }
    }
  }
  std::erase_if(found, [](const StageTensor& used) { return used.virtual_stages.empty(); });
  return found;
}

}  // namespace isograd
