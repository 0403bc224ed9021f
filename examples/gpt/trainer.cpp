#include "trainer.h"

#include "model.h"

namespace gpt {

Trainer::Trainer(const torch::nn::Sequential& model, int level, const isograd::Group& world)
    : model_(model), parameters_(unique_parameters(model).values()) {
  const auto options = torch::optim::AdamWOptions().betas({0.9, 0.95});
  if (level == 0) {
    optimizer_ = std::make_unique<torch::optim::AdamW>(parameters_, options);
  } else {
    auto sharded = std::make_unique<isograd::ShardedOptimizer>(parameters_, options, world);
    sharded_ = sharded.get();
    optimizer_ = std::move(sharded);
  }

  if (level < 2) {
    parallel_.emplace(model, world);
  } else if (level == 2) {
    parallel_.emplace(model, *sharded_);
  } else {
    parallel_.emplace(model, *sharded_,
                      isograd::DataParallelOptions{.shard_parameters = blocks_of(model)});
  }
}

double Trainer::clip_gradients(double max_norm) {
  return sharded_ != nullptr ? sharded_->clip_grad_norm(max_norm).item<double>()
                             : torch::nn::utils::clip_grad_norm_(parameters_, max_norm);
}

void Trainer::update(double learning_rate) {
  optimizer_->param_groups().front().options().set_lr(learning_rate);
  optimizer_->step();
}

void Trainer::save(const std::string& path, int steps_done) {
  isograd::save(path, {.model = model_, .optimizer = optimizer_.get(), .extra = steps_done});
}

int Trainer::load(const std::string& path) {
  return static_cast<int>(
      isograd::load(path, {.model = model_, .optimizer = optimizer_.get()}).toInt());
}

}  // namespace gpt
