#pragma once

#include <isograd/group.h>
#include <torch/nn/modules/container/sequential.h>

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

namespace isograd::testing {

/// An embedding, blocks of two linear layers, and a head that is tied to the embedding. Neither two
/// nor three ranks divide any of its widths. It starts on the CPU, always with the same values.
struct WordModel {
  static constexpr std::int64_t kWords = 131;
  using Modules = std::vector<std::shared_ptr<torch::nn::Module>>;

  /// With a group, it has the tensor-parallel layers. Without one, it has LibTorch's.
  explicit WordModel(std::optional<Group> tensor_group = std::nullopt);

  /// With the tied weight once.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  [[nodiscard]] Modules blocks() const;
  /// Gathers each block that is sharded.
  [[nodiscard]] at::Tensor logits(const at::Tensor& words) const;
  [[nodiscard]] at::Tensor loss(const at::Tensor& logits, const at::Tensor& next_words) const;

  const std::optional<Group> group;
  /// While this is true, backward throws between the two layers of the last block.
  const std::shared_ptr<std::atomic<bool>> fails_in_backward =
      std::make_shared<std::atomic<bool>>();
  torch::nn::Sequential layers;
};

}  // namespace isograd::testing
