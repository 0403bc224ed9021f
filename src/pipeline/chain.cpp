#include "pipeline/chain.h"

#include <isograd/error.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"

namespace isograd {

std::vector<std::int64_t> weigh(const std::vector<std::optional<LayerTensors>>& layers) {
  std::vector<std::int64_t> weights(layers.size(), 1);
  if (std::ranges::all_of(layers, &std::optional<LayerTensors>::has_value)) {
    for (std::size_t index = 0; index < layers.size(); ++index) {
      std::unordered_set<const c10::TensorImpl*> seen;
      for (const at::Tensor& parameter : layers[index]->tensors.parameters) {
        weights[index] +=
            seen.insert(parameter.unsafeGetTensorImpl()).second ? parameter.numel() : 0;
      }
    }
  }
  return weights;
}

std::vector<Holding> holdings_of(const std::vector<std::optional<LayerTensors>>& layers,
                                 const std::vector<int>& parts, const Layout& layout) {
  std::vector<Holding> holdings;
  std::unordered_map<const c10::TensorImpl*, std::size_t> indices;
  const auto add = [&](const at::Tensor& tensor, const std::string& name, bool is_buffer,
                       int part) {
    const auto [index, is_new] = indices.emplace(tensor.unsafeGetTensorImpl(), holdings.size());
    Holding& holding =
        is_new ? holdings.emplace_back(Holding{tensor, is_buffer}) : holdings[index->second];
    if (std::ranges::find(holding.names, name) == holding.names.end()) {
      holding.names.push_back(name);
    }
    if (layout.stage_of(part) == layout.stage) {
      holding.parts.insert(part);
    }
  };
  // A tensor's first name must be one that all ranks know.
  for (const bool local : {false, true}) {
    const std::size_t known = holdings.size();
    for (std::size_t index = 0; index < layers.size(); ++index) {
      if (!layers[index] || layers[index]->is_local != local) {
        continue;
      }
      const auto& [tensors, names, is_local, borrowed] = *layers[index];
      for (std::size_t each = 0; each < tensors.parameters.size(); ++each) {
        add(tensors.parameters[each], names.parameters[each], false, parts[index]);
      }
      for (std::size_t each = 0; each < tensors.buffers.size(); ++each) {
        add(tensors.buffers[each], names.buffers[each], true, parts[index]);
      }
      for (const at::Tensor& parameter : borrowed) {
        if (const std::size_t at = indices.at(parameter.unsafeGetTensorImpl()); at >= known) {
          throw UsageError(
              text("A factory has not made ", holdings[at].names.back(),
                   " itself, so other stages may use it unseen. Give one layer that has "
                   "it as a module, which all ranks see."));
        }
      }
    }
  }
  std::erase_if(holdings, [](const Holding& holding) { return holding.parts.empty(); });
  return holdings;
}

}  // namespace isograd
