#include "device/word_model.h"

#include <ATen/ATen.h>
#include <isograd/sharded_parameters.h>
#include <isograd/tensor_parallel.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <stdexcept>

namespace isograd::testing {
namespace {

constexpr std::int64_t kOuterWidth = 67;
constexpr std::int64_t kInnerWidth = 149;
constexpr int kBlocks = 3;

struct WordBlock : torch::nn::Module {
  /// With `joins_between`, the activations between the two layers are whole.
  WordBlock(const std::optional<Group>& group, bool joins_between) {
    const torch::nn::LinearOptions widening(kOuterWidth, kInnerWidth);
    const torch::nn::LinearOptions narrowing(kInnerWidth, kOuterWidth);
    if (group) {
      up = torch::nn::AnyModule(ColumnParallelLinear(
          widening, *group, ColumnParallelOptions{.gather_output = joins_between}));
      down = torch::nn::AnyModule(
          RowParallelLinear(narrowing, *group, RowParallelOptions{.split_input = joins_between}));
    } else {
      up = torch::nn::AnyModule(torch::nn::Linear(widening));
      down = torch::nn::AnyModule(torch::nn::Linear(narrowing));
    }
    register_module("up", up.ptr());
    register_module("down", down.ptr());
  }

  at::Tensor forward(const at::Tensor& input) {
    const at::Tensor inner = up.forward(input).tanh();
    if (fails && *fails) {
      inner.register_hook([](const at::Tensor&) { throw std::runtime_error("A planted fault."); });
    }
    return (input + down.forward(inner)).tanh();
  }

  torch::nn::AnyModule up;
  torch::nn::AnyModule down;
  std::shared_ptr<std::atomic<bool>> fails;
};

struct TiedHead : torch::nn::Module {
  explicit TiedHead(const at::Tensor& table) : weight(register_parameter("weight", table)) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& input) { return at::linear(input, weight); }

  at::Tensor weight;
};

}  // namespace

WordModel::WordModel(std::optional<Group> tensor_group) : group(std::move(tensor_group)) {
  at::manual_seed(0);
  const torch::nn::EmbeddingOptions table(kWords, kOuterWidth);
  torch::nn::AnyModule head;
  if (group) {
    const VocabParallelEmbedding embedding(table, *group);
    layers->push_back(embedding);
    head = torch::nn::AnyModule(ColumnParallelLinear(embedding));
  } else {
    const torch::nn::Embedding embedding(table);
    layers->push_back(embedding);
    head = torch::nn::AnyModule(std::make_shared<TiedHead>(embedding->weight));
  }
  for (int index = 0; index < kBlocks; ++index) {
    const auto block = std::make_shared<WordBlock>(group, index == 1);
    block->fails = index == kBlocks - 1 ? fails_in_backward : nullptr;
    layers->push_back(block);
  }
  layers->push_back(head);
}

std::vector<at::Tensor> WordModel::parameters() const {
  std::vector<at::Tensor> all = layers->parameters();
  all.pop_back();
  return all;
}

WordModel::Modules WordModel::blocks() const {
  const Modules all = layers->children();
  return {all.begin() + 1, all.end() - 1};
}

at::Tensor WordModel::logits(const at::Tensor& words) const {
  at::Tensor hidden = words;
  for (torch::nn::AnyModule& layer : *layers.ptr()) {
    hidden = gathered(*layer.ptr(), [&] { return layer.forward(hidden); });
  }
  return hidden;
}

at::Tensor WordModel::loss(const at::Tensor& logits, const at::Tensor& next_words) const {
  return group ? vocab_parallel_cross_entropy(logits, next_words, *group)
               : at::cross_entropy_loss(logits, next_words);
}

}  // namespace isograd::testing
