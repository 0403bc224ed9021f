#include <array>

#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

/// By rank and micro-batch.
constexpr std::array<std::array<int, 2>, 2> kTokens{{{1, 7}, {3, 0}}};

void backward_over(Net& net, int rank, int micro) {
  net.loss({"a", "b"}, batch(rank, micro, {kTokens.at(rank).at(micro), 4})).backward();
}

void counted_backward(Twins& twins, int micro) {
  twins.parallel.count_samples(kTokens.at(twins.world.rank()).at(micro));
  backward_over(*twins.model, twins.world.rank(), micro);
}

void expect_mean_over_eleven_tokens(Twins& twins) {
  twins.exact = false;
  twins.run_reference(
      [](Net& net, int rank) {
        backward_over(net, rank, 0);
        backward_over(net, rank, 1);
      },
      11);
  twins.compare();
  twins.update();
}

/// Clears in one of the ways that programs do.
void clear(Net& net, int way) {
  if (way % 3 == 2) {
    for (const at::Tensor& parameter : net.parameters()) {
      parameter.grad().variable_data().zero_();
    }
  } else {
    net.zero_grad(/*set_to_none=*/way % 3 == 0);
  }
}

TEST_P(InEveryMode, CountedSamplesDivideOnce) {
  run(2, {"a", "b"}, [](Twins& twins) {
    for (int step = 0; step < 6; ++step) {
      clear(*twins.model, step);
      const int micro = step % 2;
      counted_backward(twins, micro);
      twins.run_reference([&](Net& net, int rank) { backward_over(net, rank, micro); },
                          micro == 0 ? 4 : 7);
      twins.compare();
    }
  });
}

TEST_P(InEveryMode, CountsAddUpOverMicroBatchesWithAndWithoutNoSync) {
  run(2, {"a", "b"}, [](Twins& twins) {
    for (int step = 0; step < 6; ++step) {
      clear(*twins.model, step);
      if (step < 3) {
        const auto no_sync = twins.parallel.no_sync();
        counted_backward(twins, 0);
      } else {
        counted_backward(twins, 0);
      }
      counted_backward(twins, 1);
      expect_mean_over_eleven_tokens(twins);
    }
  });
}

TEST_P(InEveryMode, ClearingForgetsTheCountsOfAbandonedMicroBatches) {
  run(2, {"a", "b"}, [](Twins& twins) {
    for (int way = 0; way < 3; ++way) {
      {
        const auto no_sync = twins.parallel.no_sync();
        counted_backward(twins, 0);
        clear(*twins.model, way);
        counted_backward(twins, 0);
      }
      counted_backward(twins, 1);
      expect_mean_over_eleven_tokens(twins);
    }
  });
}

TEST_P(InEveryMode, AStepWithNoSamplesGivesZeros) {
  run(2, {"a"}, [](Twins& twins) {
    twins.parallel.count_samples(0);
    twins.model->loss({"a"}, at::empty({0, 4})).backward();
    EXPECT_TRUE((*twins.model)["a"].grad().equal(at::zeros({4, 4})));
  });
}

TEST_P(InEveryMode, CountingOnSomeRanksOnlyIsRefused) {
  run(2, {"a", "b"}, [](Twins& twins) {
    const int rank = twins.world.rank();
    if (rank == 1) {
      twins.parallel.count_samples(3);
    }
    EXPECT_THAT(error_of<UsageError>([&] { backward_over(*twins.model, rank, 0); }),
                HasSubstr("with count_samples, on rank 1, and without it, on rank 0"));
    EXPECT_THAT(error_of<UsageError>([&] { twins.parallel.count_samples(-1); }), HasSubstr("-1"));
    twins.step([](Net& net, int other) { backward_over(net, other, 0); });
  });
}

TEST_P(InEveryMode, SyncedPassesAccumulate) {
  run(2, {"a", "b"}, [](Twins& twins) {
    twins.exact = false;
    twins.step([](Net& net, int rank) {
      for (int micro = 0; micro < 3; ++micro) {
        net.loss({"a", "b"}, batch(rank, micro)).backward();
      }
    });
  });
}

TEST_P(InEveryMode, JoinDividesByTheRanksThatContribute) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    const std::array batches{2, 5, 4};
    int step = 0;
    const auto work = [&](Net& net, int rank) {
      if (step < batches.at(rank)) {
        net.loss({"a", "b", "c"}, batch(rank, step)).backward();
      }
    };
    const auto update = [&] {
      const auto running = std::ranges::count_if(batches, [&](int count) { return step < count; });
      twins.run_reference(work, static_cast<double>(running));
      twins.compare();
      twins.update();
      ++step;
    };
    while (step < batches.at(twins.world.rank())) {
      twins.model->zero_grad();
      work(*twins.model, twins.world.rank());
      update();
    }
    twins.parallel.join(update);
    EXPECT_EQ(step, 5);
    step = 0;
    twins.step(work);
  });
}

TEST_P(InEveryMode, AJoinedRankContributesItsUnfinishedAccumulation) {
  run(2, {"a", "b"}, [](Twins& twins) {
    const auto pass = [](Net& net, int rank, int micro) {
      net.loss({"a", "b"}, batch(rank, micro)).backward();
    };
    {
      const auto no_sync = twins.parallel.no_sync();
      pass(*twins.model, twins.world.rank(), 0);
    }
    twins.exact = false;
    twins.run_reference(
        [&](Net& net, int rank) {
          for (int micro = 0; micro <= rank; ++micro) {
            pass(net, rank, micro);
          }
        },
        2);
    int updates = 0;
    const auto update = [&] {
      twins.compare();
      ++updates;
    };
    if (twins.world.rank() == 1) {
      pass(*twins.model, 1, 1);
      update();
    }
    twins.parallel.join(update);
    EXPECT_EQ(updates, 1);
  });
}

}  // namespace
}  // namespace isograd::testing
