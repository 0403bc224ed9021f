#pragma once

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "batches.h"
#include "layers.h"
#include "options.h"

namespace gpt {

/// The loss of one rank's share, scaled so that the average over the ranks is the mean over the
/// global batch even when the shares are unequal.
torch::Tensor loss_of(torch::nn::Sequential& model, const Layers& layers, const Batches& batches,
                      int step, int rank, int ranks);

/// Makes the model and its AdamW, and spreads them over the ranks as `--tensor`, `--stages` and
/// `--shard` say. Every call is collective.
class Trainer {
 public:
  Trainer(const Options& options, const isograd::Group& world);

  /// Local.
  [[nodiscard]] const torch::nn::Sequential& model() const { return model_; }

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
  void shard(isograd::ShardedOptimizer& optimizer, int level);
  [[nodiscard]] isograd::ModelHandle saved_model() const;

  isograd::Group world_;
  /// The ranks that have the same slice of each layer. They divide the batch and the stages.
  isograd::Group peers_;
  Layers layers_;
  torch::nn::Sequential model_;
  /// Exactly one of these two is set.
  std::optional<isograd::Pipeline> pipeline_;
  std::optional<isograd::DataParallel> parallel_;
  /// The parameters that this rank updates.
  torch::OrderedDict<std::string, torch::Tensor> parameters_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace gpt
