// Network namespaces stand in for hosts.

#include "support/hosts.h"

#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

Ranks on_hosts(int first, int second, const char* exact = "0") {
  Ranks ranks{first + second, {{"ISOGRAD_EXACT", exact}}, {}, std::vector(first, 0)};
  ranks.hosts.resize(ranks.size, 1);
  return ranks;
}

void train(const Group& world, bool exact) {
  const auto factory = [] {
    auto net = std::make_shared<Net>(std::vector<std::string>{"a", "b", "unused"});
    net->register_parameter("large", at::randn({50001}));
    return net;
  };
  Twins twins(world, {.bucket_bytes = 64}, factory);
  twins.exact = exact;
  for (int step = 0; step < 3; ++step) {
    twins.step([&](Net& net, int rank) {
      const at::Tensor extra = (net["large"] * batch(rank, step, {50001})).sum();
      (net.loss({rank % 3 == 0 ? "a" : "b"}, batch(rank, step)) + extra).backward();
    });
  }
}

class OnTwoHosts : public ::testing::TestWithParam<std::pair<int, int>> {};

INSTANTIATE_TEST_SUITE_P(DataParallel, OnTwoHosts,
                         ::testing::Values(std::pair(2, 2), std::pair(3, 1), std::pair(8, 8)));

TEST_P(OnTwoHosts, GradientsEqualOneProcess) {
  run_ranks(on_hosts(GetParam().first, GetParam().second), [](const Group& world) {
    EXPECT_EQ(world.transport(), "shm+gloo");
    train(world, /*exact=*/false);
  });
}

TEST_P(OnTwoHosts, ExactGradientsAreBitIdentical) {
  run_ranks(on_hosts(GetParam().first, GetParam().second, "1"),
            [](const Group& world) { train(world, /*exact=*/true); });
}

TEST(TwoHosts, EachByteCrossesOnceEachWayAndHalfAsManyInAReduceScatter) {
  run_ranks(on_hosts(3, 3), [](const Group& world) {
    const at::Tensor data = at::ones({6, 200'000});
    const auto tensors_crossing = [&](const std::function<void()>& call) {
      world.barrier();
      const std::int64_t before = Hosts::bytes_between();
      world.barrier();
      call();
      world.barrier();
      return static_cast<double>(Hosts::bytes_between() - before) / data.nbytes();
    };
    EXPECT_NEAR(tensors_crossing([&] { world.all_reduce(data); }), 2, 0.2);
    const at::Tensor part = at::empty({200'000});
    EXPECT_NEAR(tensors_crossing([&] { world.reduce_scatter(part, data); }), 1, 0.1);
    EXPECT_NEAR(tensors_crossing([&] { world.all_gather(data, part); }), 1, 0.1);
    EXPECT_TRUE(data.eq(36).all().item<bool>());
  });
}

}  // namespace
}  // namespace isograd::testing
