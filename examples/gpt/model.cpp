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
  Embedding(const TiedLayers& bytes, std::int64_t context) : bytes_(bytes.embedding) {
    register_parameter("bytes", bytes.weight);
    positions_ = register_parameter(
        "positions", torch::randn({context, bytes.weight.size(1)}) * kEmbeddingScale);
  }

  torch::Tensor forward(const torch::Tensor& input) {
    return bytes_.forward(input) + positions_.narrow(0, 0, input.size(1));
  }

 private:
  nn::AnyModule bytes_;
  torch::Tensor positions_;
};

/// One matrix holds the queries, keys and values, so a range of its rows is not a range of heads.
/// When it is split, its output is therefore gathered, and every rank runs all heads.
class Attention : public nn::Module {
 public:
  Attention(std::int64_t width, std::int64_t heads, const Layers& layers)
      : heads_(heads),
        input_(layers.column_linear({width, 3 * width}, {.gather_output = true})),
        output_(layers.row_linear({width, width}, {.split_input = true})) {
    register_module("input", input_.ptr());
    register_module("output", output_.ptr());
  }

  torch::Tensor forward(const torch::Tensor& x) {
    // Queries, keys and values, each [sequences, heads, positions, features].
    const auto qkv =
        input_.forward(x).unflatten(2, {3, heads_, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor mixed = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
    return output_.forward(mixed.transpose(1, 2).flatten(2));
  }

 private:
  std::int64_t heads_;
  nn::AnyModule input_;
  nn::AnyModule output_;
};

class Block : public nn::Module {
 public:
  Block(std::int64_t width, std::int64_t heads, const Layers& layers)
      : attend_(register_module(
            "attend", nn::Sequential(layer_norm(width), Attention(width, heads, layers)))),
        mlp_(register_module(
            "mlp", nn::Sequential(layer_norm(width), layers.column_linear({width, 4 * width}),
                                  nn::GELU(), layers.row_linear({4 * width, width})))) {}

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
  explicit Head(const TiedLayers& bytes)
      : norm_(register_module("norm", layer_norm(bytes.weight.size(1)))), bytes_(bytes.head) {
    register_parameter("bytes", bytes.weight);
  }

  torch::Tensor forward(const torch::Tensor& x) { return bytes_.forward(norm_(x)); }

 private:
  nn::LayerNorm norm_;
  nn::AnyModule bytes_;
};

}  // namespace

nn::Sequential make_model(const Options& options, const Layers& layers) {
  const TiedLayers bytes = layers.tied(kByteValues, options.width);
  bytes.weight.detach().mul_(kEmbeddingScale);
  nn::Sequential model;
  model->push_back("embedding", Embedding(bytes, options.context));
  for (int layer = 0; layer < options.layers; ++layer) {
    model->push_back("block" + std::to_string(layer), Block(options.width, options.heads, layers));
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
