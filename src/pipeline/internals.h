#pragma once

#include <isograd/pipeline.h>

#include <memory>

#include "pipeline/stage_description.h"

namespace isograd {

/// The library's way into the public classes.
struct PipelineInternals {
  static std::shared_ptr<const StageDescription> description(const Pipeline& pipeline);
  /// Empty if the layer has a factory.
  static const torch::nn::AnyModule& module(const Pipeline::Layer& layer) { return layer.module_; }
  static torch::nn::AnyModule build(const Pipeline::Layer& layer) { return layer.factory_(); }
};

}  // namespace isograd
