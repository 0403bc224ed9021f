#include "trainer.h"

#include "model.h"

namespace gpt {

torch::Tensor loss_of(torch::nn::Sequential& model, const Batches& batches, int step, int rank,
                      int ranks) {
  const Batch batch = batches.share(step, rank, ranks);
  const double scale = ranks / static_cast<double>(batches.tokens_per_step());
  return summed_loss(model->forward(batch.inputs), batch.targets) * scale;
}

Trainer::Trainer(const torch::nn::Sequential& model, const Options& options,
                 const isograd::Group& world)
    : model_(model), world_(world) {
  if (options.stages > 1) {
    const auto loss = [](const torch::Tensor& logits, const torch::Tensor& targets) {
      return isograd::Loss(summed_loss(logits, targets), targets.numel());
    };
    pipeline_.emplace(model, loss, world,
                      isograd::PipelineOptions{.stages = options.stages,
                                               .reduction = isograd::LossReduction::Sum});
  }
  parameters_ = pipeline_ ? pipeline_->named_parameters() : unique_parameters(model);

  const auto settings = torch::optim::AdamWOptions().betas({0.9, 0.95});
  if (options.shard == 0) {
    optimizer_ = std::make_unique<torch::optim::AdamW>(parameters_.values(), settings);
  } else {
    auto sharded = std::make_unique<isograd::ShardedOptimizer>(
        parameters_.values(), settings, pipeline_ ? pipeline_->data_group() : world);
    sharded_ = sharded.get();
    optimizer_ = std::move(sharded);
  }

  if (options.shard == 3) {
    parallel_.emplace(model, *sharded_,
                      isograd::DataParallelOptions{.shard_parameters = blocks_of(model)});
  } else if (options.shard == 2) {
    parallel_.emplace(model, *sharded_);
  } else if (!pipeline_) {
    parallel_.emplace(model, world);
  }
}

double Trainer::compute_gradients(const Batches& batches, int step) {
  optimizer_->zero_grad();
  if (pipeline_) {
    const Batch batch = batches.share(step, pipeline_->replica(), pipeline_->replicas());
    return pipeline_->forward_backward(batch.inputs, batch.targets).item<double>();
  }
  const torch::Tensor loss = loss_of(model_, batches, step, world_.rank(), world_.size());
  loss.backward();  // The gradients are averaged when this returns.
  const torch::Tensor mean = loss.detach();
  world_.all_reduce(mean, isograd::ReduceOp::Average);
  return mean.item<double>();
}

double Trainer::clip_gradients(double max_norm) {
  if (pipeline_) {
    return pipeline_->clip_grad_norm(max_norm).item<double>();
  }
  return sharded_ != nullptr ? sharded_->clip_grad_norm(max_norm).item<double>()
                             : torch::nn::utils::clip_grad_norm_(parameters_.values(), max_norm);
}

void Trainer::update(double learning_rate) {
  optimizer_->param_groups().front().options().set_lr(learning_rate);
  optimizer_->step();
}

isograd::ModelHandle Trainer::saved_model() const {
  return pipeline_ ? isograd::ModelHandle(*pipeline_) : model_;
}

void Trainer::save(const std::string& path, int steps_done) {
  isograd::save(path, {.model = saved_model(), .optimizer = optimizer_.get(), .extra = steps_done});
}

int Trainer::load(const std::string& path) {
  return static_cast<int>(
      isograd::load(path, {.model = saved_model(), .optimizer = optimizer_.get()}).toInt());
}

void Trainer::copy_weights_to(const torch::nn::Sequential& copy) {
  isograd::gathered(*model_, [&] {
    for (const auto& parameter : unique_parameters(copy)) {
      const torch::Tensor* own = parameters_.find(parameter.key());
      const torch::Tensor holder = torch::tensor(own != nullptr ? world_.rank() : 0);
      world_.all_reduce(holder, isograd::ReduceOp::Max);
      if (own != nullptr) {
        parameter->detach().copy_(own->detach());
      }
      world_.broadcast(parameter->detach(), holder.item<int>());
    }
  });
}

}  // namespace gpt
