#include "elastic.h"

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "model.h"
#include "progress.h"

namespace gpt {
namespace {

using torch::nn::Sequential;

constexpr int kMicroBatches = 4;
const torch::optim::AdamWOptions kAdamW = torch::optim::AdamWOptions().betas({0.9, 0.95});

torch::Tensor microbatch_loss(Sequential& model, const Batches& batches, std::int64_t step,
                              std::int64_t index) {
  const Batch batch = batches.share(static_cast<int>(step), static_cast<int>(index), kMicroBatches);
  return Layers().summed_loss(model->forward(batch.inputs), batch.targets) / batch.targets.numel();
}

/// A plain loop that uses nothing of isograd. LibTorch offers its fused AdamW only as a function.
Sequential train_alone(const Options& options, const Batches& batches) {
  torch::manual_seed(options.seed);
  Sequential model = make_model(options);
  const std::vector<torch::Tensor> weights = unique_parameters(model).values();
  const auto zeros = [](const torch::Tensor& like) { return torch::zeros_like(like); };
  const std::vector<torch::Tensor> means = c10::fmap(weights, zeros);
  const std::vector<torch::Tensor> squares = c10::fmap(weights, zeros);
  for (int step = 0; step < options.steps; ++step) {
    model->zero_grad();
    for (int index = 0; index < kMicroBatches; ++index) {
      (microbatch_loss(model, batches, step, index) / kMicroBatches).backward();
    }
    const torch::NoGradGuard no_grad;
    torch::_fused_adamw_(weights, c10::fmap(weights, [](const auto& each) { return each.grad(); }),
                         means, squares, {},
                         std::vector(weights.size(), torch::tensor(step + 1.0F)),
                         learning_rate(options, step), std::get<0>(kAdamW.betas()),
                         std::get<1>(kAdamW.betas()), kAdamW.weight_decay(), kAdamW.eps(),
                         /*amsgrad=*/false, /*maximize=*/false);
  }
  return model;
}

bool is_replacement() {
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  return restarts != nullptr && std::string_view(restarts) != "0";
}

}  // namespace

int run_elastic(const Options& options, const Batches& batches) {
  if (options.batch < kMicroBatches) {
    throw std::runtime_error(
        c10::str("--elastic needs a --batch of at least ", kMicroBatches, "."));
  }
  torch::manual_seed(options.seed);
  Sequential model = make_model(options);
  torch::optim::AdamW optimizer(unique_parameters(model).values(), kAdamW);
  isograd::ElasticTrainer trainer(
      model, optimizer,
      {.microbatches = kMicroBatches,
       .sharding = options.shard,
       .shard_parameters = options.shard == 3 ? blocks_of(model) : decltype(blocks_of(model))()});

  const bool is_doomed = trainer.size() > 1 && trainer.rank() == 0 && !is_replacement();
  const auto loss_of = [&](std::int64_t step, std::int64_t index) {
    const torch::Tensor loss = microbatch_loss(model, batches, step, index);
    if (is_doomed && step == options.steps / 4) {
      static_cast<void>(std::raise(SIGKILL));
    }
    return loss;
  };
  std::optional<Progress> progress;
  while (trainer.steps() < options.steps) {
    const auto step = static_cast<int>(trainer.steps());
    optimizer.param_groups().front().options().set_lr(learning_rate(options, step));
    if (trainer.rank() == 0 && !progress) {
      progress.emplace(step, options.steps, batches.tokens_per_step());
    }
    const auto loss = trainer.step(loss_of).item<double>();
    if (progress) {
      progress->advance(loss);
    }
  }
  progress.reset();

  const std::vector<torch::Tensor> weights = isograd::gathered(*model, [&] {
    return c10::fmap(model->parameters(), [](const auto& each) { return each.detach().clone(); });
  });
  if (trainer.rank() != 0) {
    return EXIT_SUCCESS;
  }
  std::cout << "Training again, in one process\n" << std::flush;
  const bool is_same =
      std::ranges::equal(weights, train_alone(options, batches)->parameters(), at::equal);
  std::cout << "Final weights against one process: " << (is_same ? "bit-identical" : "DIFFERENT")
            << '\n';
  return is_same ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace gpt
