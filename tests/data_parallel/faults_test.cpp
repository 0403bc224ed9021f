#include <torch/nn/modules/linear.h>

#include <csignal>

#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Names = std::vector<std::string>;

struct Planted : std::runtime_error {
  Planted() : std::runtime_error("planted") {}
};

at::Tensor throwing_in_backward(const at::Tensor& tensor) {
  tensor.register_hook([](const at::Tensor&) { throw Planted(); });
  return tensor;
}

void good_step(Twins& twins) {
  twins.step([](Net& net, int rank) { net.loss({"a", "b", "c"}, batch(rank, 0)).backward(); });
}

/// Runs backward on a loss that throws on `culprit`.
void expect_abort(const Group& world, int culprit, const at::Tensor& loss) {
  if (world.rank() == culprit) {
    error_of<Planted>([&] { loss.backward(); });
  } else {
    EXPECT_THAT(error_of<StepAbortedError>([&] { loss.backward(); }),
                HasSubstr("threw on rank " + std::to_string(culprit)));
  }
  // The culprit does not have to do anything for the others to get their error.
  world.barrier();
}

TEST_P(InEveryMode, ABackwardThatThrowsAbortsTheStepOnAllRanks) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    Net& net = *twins.model;
    const int rank = twins.world.rank();
    for (int round = 0; round < 3; ++round) {
      at::Tensor hidden = net.layer("a", batch(rank, 0));
      hidden = rank == 1 ? throwing_in_backward(hidden) : hidden;
      expect_abort(twins.world, 1, net.loss({"b", "c"}, hidden));
      EXPECT_FALSE(net["c"].grad().defined());

      hidden = throwing_in_backward(net.layer("a", batch(rank, 0)));
      error_of<Planted>([&] { net.loss({"b", "c"}, hidden).backward(); });
      good_step(twins);
    }
  });
}

TEST_P(InEveryMode, AThrowInsideACheckpointAbortsOnce) {
  run(2, {"a", "b", "c"}, [](Twins& twins) {
    Net& net = *twins.model;
    const int rank = twins.world.rank();
    good_step(twins);
    const auto region = [&](const at::Tensor& input) {
      const at::Tensor hidden = net.layer("a", input);
      return net.layer("b", rank == 0 ? throwing_in_backward(hidden) : hidden);
    };
    expect_abort(twins.world, 0, net.loss({"c"}, reentrant_checkpoint(region, batch(rank, 0))));
    good_step(twins);
  });
}

TEST_P(InEveryMode, AThrowBeforeAnyParameterAbortsATrackedStep) {
  run(2, {"a", "b", "c"}, [](Twins& twins) {
    good_step(twins);
    const at::Tensor loss = twins.model->loss({"a", "b", "c"}, batch(twins.world.rank(), 0));
    expect_abort(twins.world, 1,
                 twins.parallel.track(twins.world.rank() == 1 ? throwing_in_backward(loss) : loss));
    good_step(twins);
  });
}

TEST_P(InEveryMode, AThrowAbortsModelsThatBackwardHadNotReached) {
  run(2, {"a", "b", "c"}, [](Twins& first) {
    Twins second(first.world, GetParam().options,
                 [] { return std::make_shared<Net>(Names{"a", "b", "c"}); });
    const int rank = first.world.rank();
    for (const auto& [inner, outer] : {std::pair(&first, &second), std::pair(&second, &first)}) {
      at::Tensor hidden = outer->model->layer("a", inner->model->layer("a", batch(rank, 0)));
      hidden = rank == 1 ? throwing_in_backward(hidden) : hidden;
      expect_abort(first.world, 1, outer->model->loss({"b"}, hidden));
      for (int step = 0; step < 2; ++step) {
        good_step(first);
        good_step(second);
      }
    }
  });
}

TEST_P(InEveryMode, AnExtraBatchIsAMismatch) {
  run(2, {"a", "b", "c"}, [](Twins& twins) {
    good_step(twins);
    const std::string message = error_of<MismatchError>([&] {
      if (twins.world.rank() == 1) {
        good_step(twins);
      }
      twins.world.barrier();
    });
    EXPECT_THAT(message, AllOf(HasSubstr("rank 0 is in barrier"), HasSubstr("backward()")));
  });
}

TEST_P(InEveryMode, ADeadRankIsNamed) {
  run_ranks({3, {{"ISOGRAD_TRANSPORT", GetParam().transport}}, {2}}, [](const Group& world) {
    Twins twins(world, GetParam().options,
                [] { return std::make_shared<Net>(Names{"a", "b", "c"}); });
    const std::string message = error_of<PeerError>([&] {
      good_step(twins);
      if (world.rank() == 2) {
        static_cast<void>(std::raise(SIGKILL));
      }
      good_step(twins);
    });
    EXPECT_THAT(message, AllOf(HasSubstr("Rank 2"), HasSubstr("died")));
  });
}

void expect_mismatch(const std::function<void(Net&, DataParallelOptions&)>& on_rank_two,
                     const ::testing::Matcher<std::string>& message) {
  run_ranks({3}, [&](const Group& world) {
    const auto net = std::make_shared<Net>(Names{"a"});
    net->register_module("head", torch::nn::Linear(4, 4));
    DataParallelOptions options;
    if (world.rank() == 2) {
      on_rank_two(*net, options);
    }
    EXPECT_THAT(error_of<MismatchError>([&] { const DataParallel parallel(net, world, options); }),
                message);
  });
}

TEST(DataParallel, NamesTheFirstDifferenceBetweenTheModels) {
  expect_mismatch([](Net& net, auto&) { net.replace_module("head", torch::nn::Linear(4, 5)); },
                  HasSubstr("rank 0 has the parameter head.weight as float32 [4, 4], "
                            "rank 2 has the parameter head.weight as float32 [5, 4]"));
  expect_mismatch([](Net& net, auto&) { net.to(at::kDouble); }, HasSubstr("a as float64"));
  expect_mismatch([](Net& net, auto&) { net.register_buffer("extra", at::ones({2})); },
                  HasSubstr("rank 0 has nothing more, rank 2 has the buffer extra"));
  expect_mismatch([](Net&, auto& options) { options.bucket_bytes = 8; },
                  HasSubstr("bucket_bytes=8"));
}

TEST(DataParallel, RefusesBadArgumentsWithoutHarm) {
  run_ranks({2}, [](const Group& world) {
    const auto net = std::make_shared<Net>(Names{"a"});
    EXPECT_THAT(
        error_of<UsageError>([&] { const DataParallel parallel(net, world, {.bucket_bytes = 0}); }),
        HasSubstr("bucket size is 0"));
    net->register_parameter("meta", at::empty({2}, at::kMeta));
    EXPECT_THAT(error_of<UsageError>([&] { const DataParallel parallel(net, world); }),
                HasSubstr("the parameter meta"));
    world.barrier();
  });
}

}  // namespace
}  // namespace isograd::testing
