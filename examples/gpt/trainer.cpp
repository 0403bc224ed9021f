#include "trainer.h"

#include "model.h"

namespace gpt {

torch::Tensor loss_of(torch::nn::Sequential& model, const Layers& layers, const Batches& batches,
                      int step, int rank, int ranks) {
  const Batch batch = batches.share(step, rank, ranks);
  const double scale = ranks / static_cast<double>(batches.tokens_per_step());
  return layers.summed_loss(model->forward(batch.inputs), batch.targets) * scale;
}

// A layer is split among neighbouring ranks, because they exchange the most and share a host.
Trainer::Trainer(const Options& options, const isograd::Group& world)
    : world_(world),
      peers_(options.tensor > 1 ? world.split(world.rank() % options.tensor) : world),
      layers_(options.tensor > 1 ? Layers(world.split(world.rank() / options.tensor)) : Layers()),
      model_(make_model(options, layers_)) {
  if (options.stages > 1) {
    const auto loss = [this](const torch::Tensor& logits, const torch::Tensor& targets) {
      return isograd::Loss(layers_.summed_loss(logits, targets), targets.numel());
    };
    pipeline_.emplace(model_, loss, peers_,
                      isograd::PipelineOptions{.stages = options.stages,
                                               .reduction = isograd::LossReduction::Sum});
  }
  parameters_ = pipeline_ ? pipeline_->named_parameters() : unique_parameters(model_);

  const auto settings = torch::optim::AdamWOptions().betas({0.9, 0.95});
  if (options.shard == 0) {
    optimizer_ = std::make_unique<torch::optim::AdamW>(parameters_.values(), settings);
  } else {
    auto sharded = std::make_unique<isograd::ShardedOptimizer>(
        parameters_.values(), settings, pipeline_ ? pipeline_->data_group() : peers_);
    if (options.shard >= 2) {
      shard(*sharded, options.shard);
    }
    optimizer_ = std::move(sharded);
  }
  if (options.shard < 2 && !pipeline_) {
    parallel_.emplace(model_, peers_);
  }
}

void Trainer::shard(isograd::ShardedOptimizer& optimizer, int level) {
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
  if (level == 3) {
    modules = blocks_of(model_);
  }
  if (pipeline_) {
    pipeline_->shard(optimizer, modules);
  } else {
    parallel_.emplace(model_, optimizer, isograd::DataParallelOptions{.shard_parameters = modules});
  }
}

double Trainer::compute_gradients(const Batches& batches, int step) {
  optimizer_->zero_grad();
  if (pipeline_) {
    const Batch batch = batches.share(step, pipeline_->replica(), pipeline_->replicas());
    return pipeline_->forward_backward(batch.inputs, batch.targets).item<double>();
  }
  const torch::Tensor loss = loss_of(model_, layers_, batches, step, peers_.rank(), peers_.size());
  loss.backward();  // The gradients are averaged when this returns.
  const torch::Tensor mean = loss.detach();
  peers_.all_reduce(mean, isograd::ReduceOp::Average);
  return mean.item<double>();
}

double Trainer::clip_gradients(double max_norm) {
  const torch::Tensor norm =
      pipeline_ ? pipeline_->clip_grad_norm(max_norm) : isograd::clip_grad_norm(model_, max_norm);
  return norm.item<double>();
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
        layers_.copy_whole(*own, parameter.value());
      }
      world_.broadcast(parameter->detach(), holder.item<int>());
    }
  });
}

}  // namespace gpt
