#include "soak/training.h"

#include <torch/torch.h>

namespace isograd::testing {

/// Adds a number whose gradient is `slopes`, which are small and whole, so that sums are exact.
struct Training::Layer : torch::nn::Module {
  explicit Layer(std::int64_t elements)
      : slopes(at::arange(elements).remainder(7).to(at::kFloat)),
        weight(register_parameter("weight", at::zeros({elements}))) {}

  at::Tensor forward(const at::Tensor& input) {
    return gathered(*this, [&] { return input + (weight * slopes).sum(); });
  }

  at::Tensor slopes;
  at::Tensor weight;
};

Training::Training(const Group& world, Way way, std::int64_t elements)
    : world_(world), layers_{std::make_shared<Layer>(elements), std::make_shared<Layer>(elements)} {
  const torch::nn::Sequential model(layers_[0], layers_[1]);
  const torch::optim::SGDOptions rate(1);
  DataParallelOptions options{.bucket_bytes = 1024, .overlap = way == Way::Overlapped};
  if (way == Way::Pipeline) {
    const auto loss = [](const at::Tensor& y, const at::Tensor& push) { return (y * push).mean(); };
    pipeline_.emplace(model, loss, world, PipelineOptions{.stages = 2, .microbatches = 2});
    layers_ = {layers_[pipeline_->stage()]};
    optimizer_ = std::make_unique<torch::optim::SGD>(pipeline_->parameters(), rate);
  } else if (way == Way::Plain || way == Way::Overlapped) {
    optimizer_ = std::make_unique<torch::optim::SGD>(model->parameters(), rate);
    parallel_.emplace(model, world, options);
  } else {
    if (way == Way::ShardedParameters) {
      options.shard_parameters = model->children();
    }
    auto sharded = std::make_unique<ShardedOptimizer>(model->parameters(), rate, world);
    parallel_.emplace(model, *sharded, options);
    optimizer_ = std::move(sharded);
  }
}

void Training::step() {
  // Replica r pushes with r + 1, forth twice and then back twice, so the weights stay small.
  const int replica = pipeline_ ? pipeline_->replica() : world_.rank();
  const int replicas = pipeline_ ? pipeline_->replicas() : world_.size();
  const double direction = steps_++ % 4 < 2 ? 1 : -1;
  const at::Tensor push = at::full({2}, direction * (replica + 1));
  optimizer_->zero_grad();
  if (pipeline_) {
    pipeline_->forward_backward(at::zeros({2}), push);
  } else {
    (layers_[1]->forward(layers_[0]->forward(at::zeros({2}))) * push).mean().backward();
  }
  optimizer_->step();

  distance_ += direction * (replicas + 1) / 2;
  const at::NoGradGuard no_grad;
  for (const auto& layer : layers_) {
    const at::Tensor weight = gathered(*layer, [&] { return layer->weight.clone(); });
    ASSERT_TRUE(weight.equal(layer->slopes * -distance_)) << "after step " << steps_;
  }
}

}  // namespace isograd::testing
