// The elastic trainer on a device, whose communicators a recovery aborts and rebuilds.

#include <isograd/isograd.h>

#include <csignal>

#include "device/chain.h"

namespace isograd::testing {
namespace {

constexpr int kMicroBatches = 4;
constexpr int kSteps = 4;

std::vector<at::Tensor> weights_of_one_process() {
  const Chain model(at::kCPU, {});
  torch::optim::SGD optimizer(model.parameters(), chain_options());
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    for (int index = 0; index < kMicroBatches; ++index) {
      (model.loss(chain_rows((step * kMicroBatches) + index)) / kMicroBatches).backward();
    }
    optimizer.step();
  }
  return model.weights();
}

void train_and_lose_a_rank(const Route& route, int level, bool exact) {
  const ScratchFolder folder;
  const auto body = [&](const Rank& rank) {
    const auto model = std::make_shared<Chain>(rank.device, ChainShape());
    torch::optim::SGD optimizer(model->parameters(), chain_options());
    ElasticTrainer trainer(
        model, optimizer,
        {.microbatches = kMicroBatches,
         .sharding = level,
         .shard_parameters = level == 3 ? model->children() : decltype(model->children())(),
         .init = {"file://" + (folder.path() / "meet").string(), rank.world.rank(),
                  rank.world.size(), std::nullopt, exact}});
    const auto loss_of = [&](std::int64_t step, std::int64_t index) {
      if (step == 2 && rank.world.rank() == 0) {
        static_cast<void>(std::raise(SIGKILL));
      }
      return model->loss(
          chain_rows(static_cast<int>((step * kMicroBatches) + index)).to(rank.device));
    };
    while (trainer.steps() < kSteps) {
      trainer.step(loss_of, /*max_norm=*/1e6);
    }
    EXPECT_EQ(trainer.size(), route.ranks - 1);
    EXPECT_TRUE(are_close(model->weights(), weights_of_one_process()));
  };
  run_on(route, body, /*killed=*/{0});
}

TEST_P(BetweenRanks, AnElasticTrainerOutlivesARankAtEveryLevel) {
  for (const int level : {0, 2, 3}) {
    SCOPED_TRACE(level);
    train_and_lose_a_rank(GetParam(), level, /*exact=*/level == 2);
  }
}

}  // namespace
}  // namespace isograd::testing
