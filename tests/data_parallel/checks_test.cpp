// Weights that drift apart, and gradients that are not finite.

#include <torch/utils.h>

#include "base/text.h"
#include "data_parallel/twins.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::shared_ptr<Net> make_net() {
  auto net = std::make_shared<Net>(std::vector<std::string>{"a", "b", "c"});
  net->register_parameter("frozen", at::ones({3, 500}, at::kBFloat16).t(), /*requires_grad=*/false);
  return net;
}

void update(Net& net, double rate = 0.01) {
  const torch::NoGradGuard no_grad;
  for (const at::Tensor& parameter : net.parameters()) {
    if (parameter.grad().defined()) {
      parameter.sub_(parameter.grad(), rate);
    }
  }
  net.zero_grad();
}

void train(Net& net, int rank, int steps, double rate = 0.01) {
  for (int step = 0; step < steps; ++step) {
    net.loss({"a", "b", "c"}, batch(rank, step)).backward();
    update(net, rate);
  }
}

TEST_P(InEveryMode, AnEditOfOneElementOnOneRankIsNamedWithinAHundredSteps) {
  for (const int odd : {0, 2}) {
    run(3, make_net, [&](Twins& twins) {
      const int rank = twins.world.rank();
      train(*twins.model, rank, 70);
      if (rank == odd) {
        (*twins.model)["frozen"][odd == 0 ? 0 : 499][odd].add_(0.01);
      }
      EXPECT_THAT(error_of<MismatchError>([&] { train(*twins.model, rank, 100); }),
                  HasSubstr(text("parameter frozen has drifted on rank ", odd, ":")));
    });
  }
}

TEST(Drift, FromAnotherLearningRateIsNamedUnlessTheCheckIsOff) {
  run_ranks({3}, [](const Group& world) {
    const double rate = world.rank() == 1 ? 0.0101 : 0.01;
    Twins free(world, {.check_drift = false}, make_net);
    train(*free.model, world.rank(), 100, rate);
    Twins checked(world, {}, make_net);
    EXPECT_THAT(error_of<MismatchError>([&] { train(*checked.model, world.rank(), 100, rate); }),
                HasSubstr("a has drifted on rank 1: it differs from that of ranks 0 and 2"));
  });
}

TEST(Drift, OfARankThatHasJoinedIsNoError) {
  run_ranks({3}, [](const Group& world) {
    const Warnings warnings;
    Twins twins(world, {}, make_net);
    train(*twins.model, world.rank(), world.rank() == 2 ? 1 : 100);
    // The rank that has run out makes no update.
    twins.parallel.join([&] { twins.model->zero_grad(); });
    EXPECT_TRUE(warnings.lines().empty());

    train(*twins.model, world.rank(), 200);
    EXPECT_THAT(warnings.lines(), ElementsAre(HasSubstr("drifted on rank 2")));
    EXPECT_THAT(error_of<MismatchError>(
                    [&] { train(*twins.model, world.rank(), 100, 0.01 * (1 + world.rank())); }),
                HasSubstr("drifted on rank 1"));
  });
}

TEST_P(InEveryMode, AGradientThatIsNotFiniteOnOneRankGetsOneWarningOnAll) {
  for (const int odd : {0, 1, 2}) {
    const auto factory = [&] {
      auto net = make_net();
      net->register_parameter("large", at::zeros({70000}, odd == 1 ? at::kHalf : at::kFloat));
      return net;
    };
    run(3, factory, [&](Twins& twins) {
      const Warnings warnings;
      const int rank = twins.world.rank();
      const at::Tensor large = (*twins.model)["large"];
      for (int step = 0; step < 5; ++step) {
        const at::Tensor factors = at::ones_like(large);
        if (rank == odd && step >= 2) {
          factors[69999].fill_(odd == 0 ? NAN : -INFINITY);
        }
        twins.model->zero_grad();
        (twins.model->loss({"a", "b"}, batch(rank, step)) + (large * factors).sum()).backward();
        EXPECT_TRUE(step > 0 || warnings.lines().empty());
      }
      EXPECT_THAT(
          warnings.await(),
          ElementsAre(HasSubstr(text("gradient of large is not finite on rank ", odd, ","))));
      twins.world.barrier();
    });
  }
}

TEST(Finite, CoversSparseGradientsAndCanBeTurnedOff) {
  run_ranks({2}, [](const Group& world) {
    const Warnings warnings;
    for (const bool check_finite : {false, true}) {
      Twins twins(world, {.check_finite = check_finite}, make_net);
      const at::Tensor row = at::embedding((*twins.model)["b"], at::tensor({1}), -1, false, true);
      (row / world.rank() + (*twins.model)["a"][0] / (check_finite ? 1 : 0)).sum().backward();
    }
    EXPECT_THAT(warnings.await(), ElementsAre(HasSubstr("gradient of b is not finite on rank 0,")));
    world.barrier();
  });
}

}  // namespace
}  // namespace isograd::testing
