#pragma once

// Splits a chain of layers, in either language.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradients/model.h"
#include "pipeline/stage_description.h"
#include "pipeline/topology.h"

namespace isograd {

/// The tensors of a layer or any other piece of a model, with their names in the whole.
struct LayerTensors {
  ModelLists<at::Tensor> tensors;
  ModelLists<std::string> names;
  /// Whether a factory has made it, on this rank alone.
  bool is_local = false;
  /// Those of a local one's parameters that existed before it.
  std::vector<at::Tensor> borrowed;
};

/// What `PipelineTopology::assign` weighs. `layers` are empty where they have a factory.
std::vector<std::int64_t> weigh(const std::vector<std::optional<LayerTensors>>& layers);

/// The tensors of this rank's parts, from all layers that it knows and the part of each. Throws a
/// `UsageError` for a borrowed parameter whose other users no rank could find.
std::vector<StageTensor> stage_tensors_of(const std::vector<std::optional<LayerTensors>>& layers,
                                          const std::vector<int>& virtual_stages,
                                          const PipelineTopology& topology);

}  // namespace isograd
