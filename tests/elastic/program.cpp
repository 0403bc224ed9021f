#include "elastic/program.h"

#include <c10/util/hash.h>

#include "gradients/replicas.h"

namespace isograd::testing {
namespace {

constexpr std::int64_t kWidth = 150;

}  // namespace

ElasticModel::ElasticModel() {
  torch::manual_seed(0);
  first_ = register_module("first", torch::nn::Linear(kWidth, kWidth));
  second_ = register_module("second", torch::nn::Linear(kWidth, kWidth));
  rare_ = register_module("rare", torch::nn::Linear(kWidth, kWidth));
  norm_ = register_module("norm", torch::nn::BatchNorm1d(kWidth));
}

Loss ElasticModel::loss_of(std::int64_t step, std::int64_t index) {
  const std::int64_t rows = 2 + ((step + index) % 3);
  const at::Tensor input =
      at::arange(rows * kWidth).add((step * 7) + index).sin().view({rows, kWidth});
  const auto call = [](torch::nn::Linear& layer, const at::Tensor& x) {
    return gathered(*layer, [&] { return layer(x).tanh(); });
  };
  at::Tensor x = torch::dropout(norm_(call(first_, input)), 0.2, /*train=*/true);
  x = call(second_, (step + index) % 4 == 0 ? call(rare_, x) : x);
  return {torch::mse_loss(x, input), rows};
}

std::vector<std::shared_ptr<torch::nn::Module>> ElasticModel::units() const {
  return {first_.ptr(), second_.ptr(), rare_.ptr()};
}

std::uint64_t ElasticModel::checksum() const {
  std::uint64_t sum = 0;
  gathered(*this, [&] {
    for (const std::vector<at::Tensor>& list : {parameters(), buffers()}) {
      for (const at::Tensor& tensor : list) {
        sum = c10::hash_combine(sum, isograd::checksum(tensor));
      }
    }
  });
  return sum;
}

void Decay::step() {
  optimizer.param_groups().front().options().set_lr(0.01 / static_cast<double>(++steps + 1));
}

ElasticProgram::ElasticProgram(ElasticOptions options) {
  options.microbatches = 4;
  options.state = {{"decay", decay}};
  if (options.sharding == 3) {
    options.shard_parameters = model->units();
  }
  trainer = std::make_unique<ElasticTrainer>(model, optimizer, options);
}

float ElasticProgram::step() {
  const at::Tensor loss = trainer->step(std::bind_front(&ElasticModel::loss_of, model), 0.05);
  decay.step();
  return loss.item<float>();
}

}  // namespace isograd::testing
