// All calls of the same ranks share one process group, so they must be launched in one order.

#include <ATen/ATen.h>

#include "device/chain.h"
#include "device/trial.h"

namespace isograd::testing {
namespace {

TEST_P(BetweenDevices, TwoGroupsInDifferentOrdersAreAMismatch) {
  run([](const Rank& rank) {
    std::vector groups{rank.world, rank.world.split(0, 0)};
    const auto ones = [&] { return at::ones({2}).to(rank.device); };
    for (const Group& group : groups) {
      group.all_reduce(ones());
    }
    if (rank.world.rank() == 1) {
      std::swap(groups[0], groups[1]);
    }
    EXPECT_THAT(error_of<MismatchError>([&] {
                  const Work first = groups[0].all_reduce_async(ones());
                  groups[1].all_reduce_async(ones()).wait();
                  first.wait();
                }),
                ::testing::HasSubstr("The order of the collectives"));
    rank.synchronize();
  });
}

TEST_P(BetweenDevices, ACallInBackwardMayFindTheRanksAtDifferentBuckets) {
  run([](const Rank& rank) {
    Trial trial(rank, {"a", "b", "c"});
    trial.wrap({.bucket_bytes = 64});
    const at::Tensor sum = at::ones({1}).to(rank.device);
    for (int step = 0; step < 3; ++step) {
      trial.expect_step([&](const Matrices& model, const at::Tensor& batch, int other) {
        const at::Tensor hidden = model.layers({"a"}, batch);
        if (!batch.is_cpu()) {
          // As SyncBatchNorm does.
          hidden.register_hook([&](const at::Tensor&) { rank.world.all_reduce(sum); });
        }
        // Without "c", the first bucket is never full, and the second waits behind it.
        const at::Tensor second = model.layers({"b"}, hidden);
        loss_of(step == 2 && other == 1 ? second : model.layers({"c"}, second)).backward();
      });
    }
    EXPECT_EQ(sum.item<float>(), std::pow(rank.world.size(), 3));
  });
}

TEST_P(BetweenDevices, AnAbortInTheYoungerModelsPassKeepsTheOrder) {
  run([](const Rank& rank) {
    Trial older(rank, {"a", "b"});
    Trial younger(rank, {"a", "b"});
    const Trial::Work work = [](const Matrices& model, const at::Tensor& batch, int /*rank*/) {
      loss_of(model.layers({"a", "b"}, batch)).backward();
    };
    older.wrap({.bucket_bytes = 64});
    younger.wrap({.bucket_bytes = 64});
    for (int round = 0; round < 2; ++round) {
      older.expect_step(work);
      younger.expect_step(work);
      const at::Tensor hidden = younger.model->layers({"a"}, younger.begin_step());
      hidden.register_hook([&](const at::Tensor&) { TORCH_CHECK(rank.world.rank() != 1); });
      EXPECT_ANY_THROW(loss_of(younger.model->layers({"b"}, hidden)).backward());
    }
    older.expect_step(work);
  });
}

TEST_P(BetweenDevices, ARankThatLeavesTheSteadyOrderOfUnitsIsFoundAtTheEnd) {
  run([](const Rank& rank) {
    ChainTrainer trainer(rank, 3);
    const at::Tensor batch = chain_rows(0).to(rank.device);
    for (int step = 0; step < 5; ++step) {
      trainer.step(batch);
    }
    const auto call_another = [&](int layer, const at::Tensor& output) {
      if (layer == 1 && rank.world.rank() == 1) {
        static_cast<void>(trainer.model->apply(3, output));
      }
    };
    EXPECT_THAT(error_of<MismatchError>([&] { trainer.step(batch, call_another); }),
                ::testing::HasSubstr("The order of the modules with sharded parameters differs"));
    rank.synchronize();
  });
}

}  // namespace
}  // namespace isograd::testing
