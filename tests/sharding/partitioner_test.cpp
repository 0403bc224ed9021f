#include "sharding/partitioner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace isograd {
namespace {

TEST(Partitioner, GivesEachElementOneOwnerAndBalancesTheRanks) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 40);
    Partitioner partitioner(ranks, Partitioner::Cut::Slices);
    std::vector<std::int64_t> loads(ranks);
    const int tensors = 1 + static_cast<int>(random() % 60);
    for (int tensor = 0; tensor < tensors; ++tensor) {
      const auto count = static_cast<std::int64_t>(random() % (1U << (random() % 24)));
      const ShardSpec spec = partitioner.assign(count);
      ASSERT_LE(spec.first + spec.owners(), ranks);
      std::int64_t next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const auto [begin, size] = spec.range(rank);
        ASSERT_TRUE(size == 0 || begin == next);
        next += size;
        loads[rank] += size;
      }
      ASSERT_EQ(next, count);
    }
    const std::int64_t mean = std::reduce(loads.begin(), loads.end()) / ranks;
    EXPECT_LE(std::ranges::max(loads), (mean * 11 / 10) + (4 * Partitioner::kMinShardSize))
        << trial;
  }
}

TEST(Partitioner, SpreadsOneLargeTensorOverAllRanks) {
  const ShardSpec spec = Partitioner(16, Partitioner::Cut::Slices).assign(50257 * 768);
  EXPECT_EQ(spec.owners(), 16);
  EXPECT_LT(spec.shard_size - spec.range(15).size, 16 * 64);
}

TEST(Partitioner, GivesWholeTensorsToTheRankWithTheLeast) {
  Partitioner partitioner(3, Partitioner::Cut::WholeTensors);
  std::vector<int> owners;
  for (const std::int64_t count : {1000000, 10, 20, 30, 0}) {
    const ShardSpec spec = partitioner.assign(count);
    EXPECT_EQ(spec.owners(), 1);
    owners.push_back(spec.first);
  }
  EXPECT_EQ(owners, (std::vector{0, 1, 2, 1, 2}));
}

TEST(Partitioner, BalancesTrainableTensorsApartFromFrozenOnes) {
  Partitioner partitioner(2, Partitioner::Cut::WholeTensors);
  partitioner.assign(1000000, Partitioner::Use::Frozen);
  EXPECT_NE(partitioner.assign(10).first, partitioner.assign(10).first);
}

}  // namespace
}  // namespace isograd
