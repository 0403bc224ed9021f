#include <isograd/isograd.h>
#include <torch/torch.h>

#include <csignal>
#include <thread>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

TEST(ShouldStop, IsTrueOnAllRanksInTheCallAfterOneHasHadASignal) {
  for (const int signal : {SIGTERM, SIGUSR1}) {
    run_ranks({.size = 3}, [&](const Group& world) {
      EXPECT_FALSE(should_stop(world));
      EXPECT_FALSE(should_stop(world));
      if (world.rank() == 2) {
        EXPECT_EQ(std::raise(signal), 0);
      }
      EXPECT_TRUE(should_stop(world));
      EXPECT_TRUE(should_stop(world));
    });
  }
}

TEST(ShouldStop, WaitsForTheEndOfAJoin) {
  run_ranks({.size = 3}, [](const Group& world) {
    torch::nn::Linear model(2, 2);
    DataParallel parallel(model, world);
    for (int step = 0; step <= world.rank(); ++step) {
      model(torch::ones(2)).sum().backward();
      if (step == 1) {
        EXPECT_EQ(std::raise(SIGUSR1), 0);
      }
      EXPECT_FALSE(should_stop(world));
      EXPECT_EQ(step_metrics(world).steps, 0);
    }
    parallel.join([] {});
    EXPECT_TRUE(should_stop(world));
    EXPECT_EQ(step_metrics(world).steps, 2);
  });
}

TEST(StepMetrics, LeaveStartUpOutAndNameTheSlowestRank) {
  run_ranks({.size = 3}, [](const Group& world) {
    torch::nn::Linear model(100, 100);
    const DataParallel parallel(model, world);
    const auto train = [&](int steps, int slow_rank) {
      for (int step = 0; step < steps; ++step) {
        std::this_thread::sleep_for(std::chrono::milliseconds(world.rank() == slow_rank ? 300 : 0));
        model(torch::ones(100)).sum().backward();
      }
      return step_metrics(world);
    };
    EXPECT_EQ(train(1, 0).steps, 0);
    for (const int slow_rank : {2, 1}) {
      const StepMetrics metrics = train(3, slow_rank);
      EXPECT_EQ(metrics.steps, 3);
      EXPECT_EQ(metrics.slowest_rank, slow_rank);
      EXPECT_GT(metrics.step_seconds, 0.2);
      EXPECT_GT(metrics.waiting_share, 0.4);
      EXPECT_LT(metrics.waiting_share, 0.9);
      EXPECT_NEAR(metrics.bytes_sent, 4 * 10100, 1000);
    }
  });
}

struct Numbers : torch::data::Dataset<Numbers, std::size_t> {
  static constexpr std::size_t kSize = 29;

  std::size_t get(std::size_t index) override { return index; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return kSize; }
};

TEST(DistributedSampler, ResumesOnOtherRanksBehindALoaderThatReadsAhead) {
  const ScratchFolder scratch;
  // Trains on at most `most` batches of 2, and leaves the state and the samples' counts.
  const auto resume = [&](int ranks, std::size_t most, bool is_first) {
    run_ranks({.size = ranks}, [&](const Group& world) {
      DistributedSampler sampler(Numbers::kSize, world, {.seed = 3});
      const at::Tensor seen = torch::zeros(Numbers::kSize);
      if (!is_first) {
        const auto saved = load(scratch.path()).toTuple();
        sampler.load_state_dict(saved->elements()[0]);
        seen.add_(saved->elements()[1].toTensor(), world.rank() == 0 ? 1 : 0);
        EXPECT_EQ(sampler.epoch(), 7);
      }
      sampler.set_epoch(7);
      const auto loader = torch::data::make_data_loader(
          Numbers(), sampler, torch::data::DataLoaderOptions(2).workers(2));
      std::size_t batches = 0;
      for (const std::vector<std::size_t>& batch : *loader) {
        for (const std::size_t index : batch) {
          seen[static_cast<std::int64_t>(index)] += 1;
        }
        if (++batches == most) {
          break;
        }
      }
      error_of<UsageError>([&] { std::ignore = sampler.state_dict(); });
      world.all_reduce(seen);
      EXPECT_EQ(seen.max().item<float>(), 1);
      EXPECT_EQ(seen.min().item<float>(), batches < most ? 1 : 0);
      save(scratch.path(),
           {.extra = c10::ivalue::Tuple::create(sampler.state_dict(2 * batches), seen),
            .group = world});
    });
  };
  resume(3, 2, /*is_first=*/true);
  resume(2, 1, /*is_first=*/false);
  resume(4, 100, /*is_first=*/false);
}

TEST(DistributedSampler, FollowsItsLoaderIntoLaterEpochs) {
  run_ranks({}, [](const Group& world) {
    DistributedSampler sampler(Numbers::kSize, world);
    sampler.load_state_dict(sampler.state_dict(20));
    const auto loader = torch::data::make_data_loader(Numbers(), sampler, 1);
    for (const std::int64_t epoch : {0, 1, 2}) {
      EXPECT_EQ(std::distance(loader->begin(), loader->end()), epoch == 0 ? 9 : 29);
      const auto state = sampler.state_dict(1).toGenericDict();
      EXPECT_EQ(state.at("epoch"), epoch);
      EXPECT_EQ(state.at("position"), epoch == 0 ? 21 : 1);
    }
  });
}

TEST(DistributedSampler, KeepsAResumedPositionInItsArchiveButNotInTheNextEpoch) {
  run_ranks({}, [](const Group& world) {
    DistributedSampler first(10, world);
    first.next(4);
    DistributedSampler second(10, world);
    second.load_state_dict(first.state_dict());
    EXPECT_EQ(second.next(1), first.next(1));
    std::stringstream archive;
    torch::save(second, archive);
    DistributedSampler third(10, world);
    torch::load(third, archive);
    EXPECT_EQ(third.next(100), first.next(100));
    third.reset();
    EXPECT_EQ(third.epoch(), 1);
    EXPECT_EQ(third.size(), 10);
  });
}

TEST(DistributedSampler, AnArchiveOfOtherRanksIsRefusedAndItsRemediesWork) {
  run_ranks({2}, [](const Group& world) {
    DistributedSampler shared(10, world);
    shared.set_epoch(3);
    shared.next(2);
    std::stringstream archive;
    torch::save(shared, archive);
    const Group alone = world.split(world.rank(), 0);
    DistributedSampler sampler(10, alone);
    EXPECT_THAT(error_of<UsageError>([&] { torch::load(sampler, archive); }),
                ::testing::HasSubstr("Use state_dict, or call set_epoch instead"));
    sampler.set_epoch(4);
    EXPECT_EQ(sampler.next(100).value().size(), 10);
    sampler.load_state_dict(shared.state_dict());
    EXPECT_EQ(sampler.next(100).value().size(), 6);
  });
}

}  // namespace
}  // namespace isograd::testing
