#pragma once

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "batches.h"
#include "options.h"

namespace gpt {

/// The loss of one rank's share, scaled so that the average over the ranks is the mean over the
/// global batch even when the shares are unequal.
torch::Tensor loss_of(torch::nn::Sequential& model, const Batches& batches, int step, int rank,
                      int ranks);

/// Spreads a model and its AdamW over the ranks as `--shard` and `--stages` say. Every call is
/// collective.
class Trainer {
 public:
  Trainer(const torch::nn::Sequential& model, const Options& options, const isograd::Group& world);

  /// Gives the parameters the gradient of the mean loss over `step`'s batch, and returns that loss.
  double compute_gradients(const Batches& batches, int step);
  /// Returns the norm that the gradients had.
  double clip_gradients(double max_norm);
  void update(double learning_rate);

  void save(const std::string& path, int steps_done);
  /// Returns the steps done.
  int load(const std::string& path);
  /// Copies all of the weights into a model that is not distributed.
  void copy_weights_to(const torch::nn::Sequential& copy);

 private:
  [[nodiscard]] isograd::ModelHandle saved_model() const;

  torch::nn::Sequential model_;
  isograd::Group world_;
  /// Exactly one of these two is set.
  std::optional<isograd::Pipeline> pipeline_;
  std::optional<isograd::DataParallel> parallel_;
  /// The parameters that this rank updates.
  torch::OrderedDict<std::string, torch::Tensor> parameters_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  /// The same optimizer, if it is sharded.
  isograd::ShardedOptimizer* sharded_ = nullptr;
};

}  // namespace gpt
