#pragma once

#include <isograd/isograd.h>
#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include <functional>
#include <memory>

#include "device/rig.h"

namespace isograd::testing {

struct ChainShape {
  int layers = 4;
  /// Each layer applies this many matrices.
  int matrices = 1;
  at::ScalarType dtype = at::kFloat;
};

/// Layers of square matrices, each of which has a range on each of three ranks.
struct Chain : torch::nn::Module {
  static constexpr std::int64_t kWidth = 100;
  /// Runs after the layer with that index, on its output.
  using Probe = std::function<void(int layer, const at::Tensor& output)>;

  /// The same values on every rank and device.
  Chain(c10::Device device, const ChainShape& shape);

  /// Gathers the layer if it is sharded.
  [[nodiscard]] at::Tensor apply(int layer, const at::Tensor& input) const;
  [[nodiscard]] at::Tensor loss(at::Tensor input, const Probe& probe = nullptr) const;
  /// Collective. On the CPU.
  [[nodiscard]] std::vector<at::Tensor> weights() const;
};

at::Tensor chain_rows(int seed, std::int64_t count = 3);
torch::optim::SGDOptions chain_options();

/// A chain with its optimizer and wrapper. At level 3 each layer is a unit.
struct ChainTrainer {
  ChainTrainer(const Rank& rank, int level, const ChainShape& shape = {},
               DataParallelOptions options = {});

  void step(const at::Tensor& batch, const Chain::Probe& probe = nullptr);

  std::shared_ptr<Chain> model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<DataParallel> parallel;
};

::testing::AssertionResult are_close(const std::vector<at::Tensor>& actual,
                                     const std::vector<at::Tensor>& expected);

}  // namespace isograd::testing
