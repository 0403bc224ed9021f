#include "workloads.h"

#include <cstdint>
#include <map>
#include <stdexcept>

namespace bench {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kWords = 8192;
constexpr std::int64_t kTokens = 64;
constexpr std::int64_t kWidth = 384;
constexpr std::int64_t kHeads = 6;

nn::LayerNorm layer_norm(std::int64_t width) {
  return nn::LayerNorm(nn::LayerNormOptions({width}));
}

struct TransformerLayer : nn::Module {
  torch::Tensor forward(const torch::Tensor& input) {
    const auto qkv = attention_in->forward(input)
                         .unflatten(2, {3, kHeads, -1})
                         .permute({2, 0, 3, 1, 4})
                         .unbind();
    const torch::Tensor mixed = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
    const torch::Tensor x = input + attention_out(mixed.transpose(1, 2).flatten(2));
    return x + mlp->forward(x);
  }

  nn::Sequential attention_in = register_module(
      "attention_in", nn::Sequential(layer_norm(kWidth), nn::Linear(kWidth, 3 * kWidth)));
  nn::Linear attention_out = register_module("attention_out", nn::Linear(kWidth, kWidth));
  nn::Sequential mlp =
      register_module("mlp", nn::Sequential(layer_norm(kWidth), nn::Linear(kWidth, 4 * kWidth),
                                            nn::GELU(), nn::Linear(4 * kWidth, kWidth)));
};

struct Gpt : nn::Module {
  Gpt() {
    for (int layer = 0; layer < 6; ++layer) {
      layers->push_back(TransformerLayer());
    }
    layers->push_back(layer_norm(kWidth));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    return torch::linear(layers->forward(torch::embedding(words, tokens) + positions), words);
  }

  torch::Tensor words = register_parameter("words", torch::randn({kWords, kWidth}) * 0.02);
  torch::Tensor positions = register_parameter("positions", torch::randn({kTokens, kWidth}) * 0.02);
  nn::Sequential layers = register_module("layers", nn::Sequential());
};

struct Shape {
  std::int64_t rows;
  std::int64_t inputs;
  std::int64_t outputs;
};

Workload regression(nn::Sequential model, Shape shape, int rank) {
  torch::manual_seed(rank + 1);
  const torch::Tensor x = torch::randn({shape.rows, shape.inputs});
  const torch::Tensor y = torch::randn({shape.rows, shape.outputs});
  return {model, [=]() mutable { return torch::mse_loss(model->forward(x), y); }};
}

Workload tiny(int rank) {
  const nn::Sequential model(nn::Linear(64, 256), nn::Tanh(), nn::Linear(256, 256), nn::Tanh(),
                             nn::Linear(256, 8));
  return regression(model, {.rows = 64, .inputs = 64, .outputs = 8}, rank);
}

Workload deep(int rank) {
  nn::Sequential model;
  for (int layer = 0; layer < 100; ++layer) {
    model->push_back(nn::Linear(64, 64));
    model->push_back(layer_norm(64));
  }
  return regression(model, {.rows = 32, .inputs = 64, .outputs = 64}, rank);
}

Workload wide(int rank) {
  nn::Sequential model;
  for (int layer = 0; layer < 6; ++layer) {
    model->push_back(nn::Linear(2048, 2048));
    model->push_back(nn::ReLU());
  }
  return regression(model, {.rows = 16, .inputs = 2048, .outputs = 2048}, rank);
}

Workload gpt(int rank) {
  nn::Sequential model(Gpt{});
  torch::manual_seed(rank + 1);
  const torch::Tensor x = torch::randint(kWords, {2, kTokens}, torch::kLong);
  const torch::Tensor y = torch::randint(kWords, {x.numel()}, torch::kLong);
  return {model, [=]() mutable {
            return nn::functional::cross_entropy(model->forward(x).flatten(0, 1), y);
          }};
}

}  // namespace

Workload make_workload(const std::string& name, int rank) {
  const std::map<std::string, Workload (*)(int)> makers{
      {"tiny", tiny}, {"deep", deep}, {"gpt", gpt}, {"wide", wide}};
  const auto maker = makers.find(name);
  if (maker == makers.end()) {
    throw std::invalid_argument("There is no workload named " + name + ".");
  }
  torch::manual_seed(0);
  return maker->second(rank);
}

}  // namespace bench
