#pragma once

// Tensor parallelism: layers whose weights are split among a group's ranks, which all compute the
// same batch. A column-parallel layer followed by a row-parallel one needs one all-reduce in
// forward and one in backward.
//
// Constructors and calls are collective. A constructor draws the random numbers of the unsplit
// layer and keeps a slice of rank 0's weights, so the model starts as the unsplit one would. It
// also gives all ranks rank 0's random generators, so that dropout keeps their activations equal.
//
// `clip_grad_norm`, `save`, `load` and `verify` know how the weights are split. For data
// parallelism or a pipeline, pass a group of ranks that all have the same rank in this one.

#include <isograd/group.h>
#include <torch/nn/module.h>
#include <torch/nn/options/embedding.h>
#include <torch/nn/options/linear.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <memory>
#include <optional>

namespace isograd {

class SplitLayer;

/// An embedding of which each rank has a range of rows. Its output is whole on every rank.
class VocabParallelEmbeddingImpl : public torch::nn::Module {
 public:
  /// `max_norm`, `scale_grad_by_freq` and `sparse` are refused.
  VocabParallelEmbeddingImpl(const torch::nn::EmbeddingOptions& options, const Group& group);

  at::Tensor forward(const at::Tensor& indices);

  at::Tensor weight;

 private:
  friend class ColumnParallelLinearImpl;

  std::optional<std::int64_t> padding_index_;
  std::shared_ptr<SplitLayer> layer_;
};
TORCH_MODULE(VocabParallelEmbedding);

struct ColumnParallelOptions {
  /// Whether every rank gets the whole output, instead of its own range of the last dimension.
  bool gather_output = false;
  /// If the output consists of attention heads, their number, which the ranks must divide.
  std::optional<std::int64_t> heads;
};

/// A linear layer of which each rank has a range of the output features. Its input is whole.
class ColumnParallelLinearImpl : public torch::nn::Module {
 public:
  ColumnParallelLinearImpl(const torch::nn::LinearOptions& linear, const Group& group,
                           const ColumnParallelOptions& options = {});
  /// Local. A head without a bias that is tied to `embedding`.
  explicit ColumnParallelLinearImpl(const VocabParallelEmbedding& embedding,
                                    const ColumnParallelOptions& options = {});

  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;
  at::Tensor bias;

 private:
  bool gather_output_;
  std::shared_ptr<SplitLayer> layer_;
};
TORCH_MODULE(ColumnParallelLinear);

struct RowParallelOptions {
  /// Whether the input is whole, instead of this rank's range of the last dimension.
  bool split_input = false;
};

/// A linear layer of which each rank has a range of the input features. Its bias and its output are
/// whole on every rank.
class RowParallelLinearImpl : public torch::nn::Module {
 public:
  RowParallelLinearImpl(const torch::nn::LinearOptions& linear, const Group& group,
                        const RowParallelOptions& options = {});

  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;
  at::Tensor bias;

 private:
  bool split_input_;
  std::shared_ptr<SplitLayer> layer_;
};
TORCH_MODULE(RowParallelLinear);

struct CrossEntropyOptions {
  std::int64_t ignore_index = -100;
  at::Reduction::Reduction reduction = at::Reduction::Mean;
  double label_smoothing = 0;
};

/// Collective. The cross-entropy of `logits`, whose last dimension is this rank's range of the
/// vocabulary, in rank order. `target` has the other dimensions, and is the same on all ranks. The
/// ranks exchange three numbers for each target, and never the logits. The result has at least 32
/// bits.
at::Tensor vocab_parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                                        const Group& group,
                                        const CrossEntropyOptions& options = {});

}  // namespace isograd
