#pragma once

// What splitting a chain of layers needs to know about their tensors, for C++ and Python alike.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gradients/model.h"
#include "pipeline/stage_description.h"
#include "pipeline/topology.h"

namespace isograd {

/// The tensors of one layer, or of any other component of a model, named as in the unsplit model.
struct LayerTensors {
  ModelLists<at::Tensor> tensors;
  ModelLists<std::string> names;
  /// Whether a factory has made the layer, so that only the ranks of its stage know it.
  bool is_local = false;
  /// For such a layer: the parameters that existed before the factory ran, and so may be tied.
  std::vector<at::Tensor> borrowed;
};

/// Each layer's cost for `PipelineTopology::assign`: one more than its number of weights. An entry
/// of `layers` is empty if its factory has not run, and then all layers cost the same.
std::vector<std::int64_t> weigh(const std::vector<std::optional<LayerTensors>>& layers);

/// The tensors that this rank's stage uses, given the layers that the rank knows and each layer's
/// virtual stage. Throws a `UsageError` for a borrowed parameter that only layers from factories
/// have, since the stages could not find out that they share it.
std::vector<StageTensor> stage_tensors_of(const std::vector<std::optional<LayerTensors>>& layers,
                                          const std::vector<int>& virtual_stages,
                                          const PipelineTopology& topology);

}  // namespace isograd
