#include <ATen/ATen.h>

#include "device/chain.h"

namespace isograd::testing {
namespace {

TEST_P(BetweenRanks, VerifyPassesTheWrapperAndFindsAMissingReduction) {
  run([](const Rank& rank) {
    const auto make = [&] { return std::make_shared<Chain>(rank.device, ChainShape{.layers = 2}); };
    const auto loss = [&](const std::shared_ptr<Chain>& model, int replica) {
      return model->loss(chain_rows(replica).to(rank.device));
    };
    const Verification wrapped = verify(make, loss, rank.world);
    EXPECT_TRUE(wrapped.ok()) << wrapped.summary;

    const auto local_step = [&](std::shared_ptr<Chain>& model) {
      loss(model, rank.world.rank()).backward();
      return nullptr;
    };
    const Verification local = verify(make, loss, rank.world, {.step = local_step});
    ASSERT_EQ(local.differences.size(), 4);
    EXPECT_EQ(local.differences.front().cause, Difference::Cause::NeverReduced);
  });
}

}  // namespace
}  // namespace isograd::testing
