#include "model.h"

#include <isograd/sharded_parameters.h>

#include <algorithm>
#include <cstdint>
#include <unordered_set>
#include <vector>

namespace gpt {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kByteValues = 256;
constexpr double kEmbeddingScale = 0.05;
constexpr double kTemperature = 0.7;

nn::LayerNorm layer_norm(std::int64_t width) {
  return nn::LayerNorm(nn::LayerNormOptions({width}));
}

class Embedding : public nn::Module {
 public:
  Embedding(const torch::Tensor& bytes, std::int64_t context)
      : bytes_(register_parameter("bytes", bytes)),
        positions_(register_parameter("positions",
                                      torch::randn({context, bytes.size(1)}) * kEmbeddingScale)) {}

  torch::Tensor forward(const torch::Tensor& input) {
    return torch::embedding(bytes_, input) + positions_.narrow(0, 0, input.size(1));
  }

 private:
  torch::Tensor bytes_;
  torch::Tensor positions_;
};

class Attention : public nn::Module {
 public:
  Attention(std::int64_t width, std::int64_t heads)
      : heads_(heads),
        input_(register_module("input", nn::Linear(width, 3 * width))),
        output_(register_module("output", nn::Linear(width, width))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    // Queries, keys and values, each [sequences, heads, positions, features].
    const auto qkv = input_(x).unflatten(2, {3, heads_, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor mixed = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
    return output_(mixed.transpose(1, 2).flatten(2));
  }

 private:
  std::int64_t heads_;
  nn::Linear input_;
  nn::Linear output_;
};

class Block : public nn::Module {
 public:
  Block(std::int64_t width, std::int64_t heads)
      : attend_(
            register_module("attend", nn::Sequential(layer_norm(width), Attention(width, heads)))),
        mlp_(register_module("mlp", nn::Sequential(layer_norm(width), nn::Linear(width, 4 * width),
                                                   nn::GELU(), nn::Linear(4 * width, width)))) {}

  torch::Tensor forward(const torch::Tensor& input) {
    // This only calls the function unless the block's weights are sharded.
    return isograd::gathered(*this, [&] {
      const torch::Tensor x = input + attend_->forward(input);
      return x + mlp_->forward(x);
    });
  }

 private:
  nn::Sequential attend_;
  nn::Sequential mlp_;
};

class Head : public nn::Module {
 public:
  explicit Head(const torch::Tensor& bytes)
      : norm_(register_module("norm", layer_norm(bytes.size(1)))),
        bytes_(register_parameter("bytes", bytes)) {}

  torch::Tensor forward(const torch::Tensor& x) { return torch::linear(norm_(x), bytes_); }

 private:
  nn::LayerNorm norm_;
  torch::Tensor bytes_;
};

}  // namespace

nn::Sequential make_model(const Options& options) {
  const torch::Tensor bytes = torch::randn({kByteValues, options.width}) * kEmbeddingScale;
  nn::Sequential model;
  model->push_back("embedding", Embedding(bytes, options.context));
  for (int layer = 0; layer < options.layers; ++layer) {
    model->push_back("block" + std::to_string(layer), Block(options.width, options.heads));
  }
  model->push_back("head", Head(bytes));
  return model;
}

std::vector<std::shared_ptr<nn::Module>> blocks_of(const nn::Sequential& model) {
  const std::vector<std::shared_ptr<nn::Module>> children = model->children();
  return {children.begin() + 1, children.end() - 1};
}

torch::OrderedDict<std::string, torch::Tensor> unique_parameters(const nn::Sequential& model) {
  torch::OrderedDict<std::string, torch::Tensor> parameters;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& parameter : model->named_parameters()) {
    if (seen.insert(parameter->unsafeGetTensorImpl()).second) {
      parameters.insert(parameter.key(), parameter.value());
    }
  }
  return parameters;
}

torch::Tensor summed_loss(const torch::Tensor& logits, const torch::Tensor& targets) {
  return nn::functional::cross_entropy(
      logits.flatten(0, 1), targets.flatten(),
      nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum));
}

std::string generate(nn::Sequential& model, const Options& options) {
  const torch::NoGradGuard no_grad;
  std::vector<std::int64_t> bytes{'\n'};
  for (int drawn = 0; drawn < options.sample; ++drawn) {
    const auto visible = std::min<std::size_t>(bytes.size(), options.context);
    const torch::Tensor input = torch::tensor(at::IntArrayRef(bytes).slice(bytes.size() - visible));
    const torch::Tensor logits = model->forward(input.unsqueeze(0))[0][-1];
    bytes.push_back((logits / kTemperature).softmax(0).multinomial(1).item<std::int64_t>());
  }
  return {bytes.begin() + 1, bytes.end()};
}

}  // namespace gpt
