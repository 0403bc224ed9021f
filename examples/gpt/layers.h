#pragma once

#include <isograd/tensor_parallel.h>
#include <torch/torch.h>

#include <cstdint>
#include <optional>

namespace gpt {

/// An embedding, and a head that shares its weight.
struct TiedLayers {
  torch::Tensor weight;
  torch::nn::AnyModule embedding;
  torch::nn::AnyModule head;
};

/// Makes the layers that `--tensor` splits. Split or not, they start from the same weights and give
/// them the same names, so a checkpoint fits both.
class Layers {
 public:
  /// Makes LibTorch's own layers.
  Layers() = default;
  /// Splits them among the group's ranks. Every call is then collective.
  explicit Layers(const isograd::Group& group) : group_(group) {}

  [[nodiscard]] torch::nn::AnyModule column_linear(
      const torch::nn::LinearOptions& linear,
      const isograd::ColumnParallelOptions& options = {}) const;
  [[nodiscard]] torch::nn::AnyModule row_linear(
      const torch::nn::LinearOptions& linear,
      const isograd::RowParallelOptions& options = {}) const;
  /// A split head gives each rank the logits of its own range of the vocabulary.
  [[nodiscard]] TiedLayers tied(std::int64_t vocabulary, std::int64_t width) const;

  /// The cross-entropy of the head's logits, summed over all positions.
  [[nodiscard]] torch::Tensor summed_loss(const torch::Tensor& logits,
                                          const torch::Tensor& targets) const;

  /// Fills `whole` from a parameter of the model, which may be this rank's slice of it.
  void copy_whole(const torch::Tensor& parameter, const torch::Tensor& whole) const;

 private:
  std::optional<isograd::Group> group_;
};

}  // namespace gpt
