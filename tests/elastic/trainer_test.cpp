// What is particular to the C++ trainer. tests/python/test_elastic*.py cover the engine.

#include <csignal>
#include <fstream>

#include "elastic/program.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

InitOptions place_of(const ScratchFolder& folder, int rank, int size) {
  return {
      .address = "file://" + (folder.path() / "meet").string(), .rank = rank, .world_size = size};
}

TEST(ElasticTrainer, ResumesFromItsCheckpointAtAnotherLevelOnOtherRanks) {
  const ScratchFolder folder;
  const auto path = folder.path() / "saved";
  const auto expected = folder.path() / "checksum";
  fork_ranks({.size = 3}, [&](int rank) {
    ElasticProgram program({.sharding = 3, .init = place_of(folder, rank, 3)});
    program.step();
    save(path, {.model = *program.trainer, .extra = 7});
    program.step();
    const std::uint64_t checksum = program.model->checksum();
    if (rank == 0) {
      std::ofstream(expected) << checksum;
    }
  });
  fork_ranks({.size = 2}, [&](int rank) {
    ElasticProgram program({.sharding = 1, .init = place_of(folder, rank, 2)});
    EXPECT_EQ(load(path, {.model = *program.trainer}).toInt(), 7);
    EXPECT_EQ(program.trainer->steps(), 1);
    EXPECT_EQ(program.decay.steps, 1);
    program.step();
    std::uint64_t checksum = 0;
    std::ifstream(expected) >> checksum;
    EXPECT_EQ(program.model->checksum(), checksum);
  });
}

TEST(ElasticTrainer, GivesTheNewGroupAfterALossAndAgreesToStop) {
  const ScratchFolder folder;
  fork_ranks({.size = 3, .killed = {0}}, [&](int rank) {
    ElasticProgram program({.sharding = 2, .init = place_of(folder, rank, 3)});
    EXPECT_FALSE(should_stop(*program.trainer));
    program.step();
    if (rank < 2) {
      static_cast<void>(std::raise(rank == 0 ? SIGKILL : SIGUSR1));
    }
    program.step();
    EXPECT_TRUE(should_stop(*program.trainer));
    const at::Tensor one = at::ones({});
    program.trainer->group().all_reduce(one);
    EXPECT_EQ(one.item<float>(), 2);
    EXPECT_EQ(program.trainer->rank(), rank - 1);
  });
}

TEST(ElasticTrainer, RunsLibTorchsOtherOptimizersAsAPlainLoopDoes) {
  const ScratchFolder folder;
  fork_ranks({.size = 3}, [&](int rank) {
    const auto make = [] {
      torch::manual_seed(0);
      return torch::nn::Sequential(torch::nn::Linear(8, 8), torch::nn::Linear(8, 1));
    };
    const auto loss_of = [](torch::nn::Sequential& model, std::int64_t index) {
      return model->forward(at::arange(8).add(index).sin()).square().sum();
    };
    torch::nn::Sequential model = make();
    torch::nn::Sequential plain = make();
    torch::optim::RMSprop optimizer(model->parameters());
    torch::optim::RMSprop plain_optimizer(plain->parameters());
    ElasticTrainer trainer(model, optimizer,
                           {.microbatches = 5, .sharding = 3, .init = place_of(folder, rank, 3)});
    for (int step = 0; step < 3; ++step) {
      trainer.step([&](std::int64_t, std::int64_t index) { return loss_of(model, index); });
      plain_optimizer.zero_grad();
      for (int index = 0; index < 5; ++index) {
        (loss_of(plain, index) / 5).backward();
      }
      plain_optimizer.step();
    }
    gathered(*model, [&] {
      EXPECT_TRUE(std::ranges::equal(model->parameters(), plain->parameters(), at::equal));
    });
  });
}

TEST(ElasticTrainer, RefusesAWrappedModel) {
  run_ranks({}, [](const Group& world) {
    const torch::nn::Linear model(2, 2);
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    const DataParallel parallel(model, world);
    EXPECT_THAT(error_of<UsageError>([&] { ElasticTrainer(model, optimizer, {}); }),
                HasSubstr("weight is sharded or wrapped already"));
  });
}

}  // namespace
}  // namespace isograd::testing
