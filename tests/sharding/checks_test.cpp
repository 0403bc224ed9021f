#include "sharding/twins.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

TEST_P(AtEveryLevel, AGradientThatIsNotFiniteOnOneRankGetsOneWarningOnAll) {
  run(3, {"a", "b"}, [](ShardedTwins& twins) {
    twins.step(std::vector<std::string>{"a", "b"});
    const Warnings warnings;
    twins.world.barrier();  // Or rank 1 could warn a rank that is not yet listening.
    const int rank = twins.world.rank();
    const auto poison = [&](const at::Tensor& gradient) {
      const at::Tensor copy = gradient.clone();
      copy[-1][-1].fill_(rank == 1 ? NAN : 0);
      return copy;
    };
    (*twins.model)["b.weight"].register_hook(poison);
    for (int step = 0; step < 2; ++step) {
      twins.optimizer.zero_grad();
      loss_of(twins.model->layers({"a", "b"}, rows(rank, step))).backward();
    }
    EXPECT_THAT(warnings.await(),
                ::testing::ElementsAre(HasSubstr("gradient of b.weight is not finite on rank 1,")));
    twins.world.barrier();
  });
}

TEST(ShardedGradients, DoNotHideTheDriftOfAWeightThatIsNotUpdated) {
  run_ranks({3}, [](const Group& world) {
    const auto factory = [] { return std::make_shared<Stack>(std::vector<std::string>{"a", "b"}); };
    ShardedTwins twins(world, {.number = 2}, factory);
    (*twins.model)["b.bias"].detach()[5].add_(world.rank() / 2);
    const std::string error = error_of<MismatchError>([&] {
      for (int step = 0; step < 100; ++step) {
        twins.optimizer.zero_grad();
        loss_of(twins.model->layers({"a"}, rows(world.rank(), step))).backward();
        twins.optimizer.step();
      }
    });
    EXPECT_THAT(error, HasSubstr("b.bias has drifted on rank 2"));
  });
}

}  // namespace
}  // namespace isograd::testing
