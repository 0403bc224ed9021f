// Network namespaces stand in for hosts.

#include "sharding/twins.h"

namespace isograd::testing {
namespace {

class ShardedOnTwoHosts : public ::testing::TestWithParam<std::pair<int, int>> {};

INSTANTIATE_TEST_SUITE_P(, ShardedOnTwoHosts,
                         ::testing::Values(std::pair(2, 2), std::pair(3, 1), std::pair(8, 8)));

TEST_P(ShardedOnTwoHosts, EveryLevelEqualsOneProcess) {
  const auto [first, second] = GetParam();
  Ranks ranks{.size = first + second, .hosts = std::vector(first, 0)};
  ranks.hosts.resize(ranks.size, 1);
  run_ranks(ranks, [](const Group& world) {
    const std::vector<std::string> layers{"a", "b", "c"};
    for (const int level : {1, 2, 3}) {
      ShardedTwins twins(world, {.number = level}, [&] { return std::make_shared<Stack>(layers); });
      for (int step = 0; step < 3; ++step) {
        twins.step(layers);
      }
    }
  });
}

}  // namespace
}  // namespace isograd::testing
