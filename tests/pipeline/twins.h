#pragma once

#include <isograd/pipeline.h>
#include <torch/nn/modules/container/sequential.h>

#include <functional>
#include <vector>

#include "support/ranks.h"

namespace isograd::testing {

inline constexpr std::int64_t kFeatures = 8;

/// Runs before each layer's forward and backward, with its index.
using Probe = std::function<void(int layer, bool backward)>;

/// Six layers. The first's output skips to the last, the first and the last share a parameter, and
/// the second and the fifth are one module. A mask with no gradient travels too.
torch::nn::Sequential tangled_model(int seed, const Probe& probe = nullptr);

struct Rows {
  at::Tensor inputs;
  at::Tensor targets;
};
Rows rows_of(int replica, int step, std::int64_t count);
at::Tensor mean_square(const at::Tensor& output, const at::Tensor& targets);

/// A pipeline, and the whole model on the CPU, which sees every replica's batch.
struct PipelineTwins {
  /// The ranks seed their models differently.
  PipelineTwins(const Group& world, const PipelineOptions& options, const Probe& probe = nullptr);

  /// Adds the gradient of the mean loss over batches of `counts` rows to the twin's.
  double run_reference(int step, const std::vector<std::int64_t>& counts);
  /// Runs those batches in both.
  void expect_call(int step, const std::vector<std::int64_t>& counts);
  [[nodiscard]] ::testing::AssertionResult gradients_match() const;
  void clear_gradients() const;
  /// Gives the twin the pipeline's weights.
  void follow_weights();

  Group world;
  torch::nn::Sequential reference;
  Pipeline pipeline;
};

}  // namespace isograd::testing
