#pragma once

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace gpt {

/// AdamW and data parallel for a model, at any level of sharding. Every call is collective.
class Trainer {
 public:
  /// `level` is that of `--shard`.
  Trainer(const torch::nn::Sequential& model, int level, const isograd::Group& world);

  /// Returns the norm that the gradients had.
  double clip_gradients(double max_norm);
  void update(double learning_rate);

  void save(const std::string& path, int steps_done);
  /// Returns the steps done.
  int load(const std::string& path);

 private:
  torch::nn::Sequential model_;
  std::vector<torch::Tensor> parameters_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  /// The same optimizer, or null at level 0.
  isograd::ShardedOptimizer* sharded_ = nullptr;
  std::optional<isograd::DataParallel> parallel_;
};

}  // namespace gpt
