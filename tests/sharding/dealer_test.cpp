#include "sharding/dealer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace isograd {
namespace {

TEST(Dealer, GivesEachElementOneOwnerAndBalancesTheRanks) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 40);
    Dealer dealer(ranks, Dealer::Cut::Slices);
    std::vector<std::int64_t> loads(ranks);
    const int tensors = 1 + static_cast<int>(random() % 60);
    for (int tensor = 0; tensor < tensors; ++tensor) {
      const auto count = static_cast<std::int64_t>(random() % (1U << (random() % 24)));
      const Split split = dealer.deal(count);
      ASSERT_LE(split.first + split.owners(), ranks);
      std::int64_t next = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const auto [begin, size] = split.range(rank);
        ASSERT_TRUE(size == 0 || begin == next);
        next += size;
        loads[rank] += size;
      }
      ASSERT_EQ(next, count);
    }
    const std::int64_t mean = std::reduce(loads.begin(), loads.end()) / ranks;
    EXPECT_LE(std::ranges::max(loads), (mean * 11 / 10) + (4 * Dealer::kShortestShare)) << trial;
  }
}

TEST(Dealer, SpreadsOneLargeTensorOverAllRanks) {
  const Split split = Dealer(16, Dealer::Cut::Slices).deal(50257 * 768);
  EXPECT_EQ(split.owners(), 16);
  EXPECT_LT(split.share - split.range(15).size, 16 * 64);
}

TEST(Dealer, GivesWholeTensorsToTheRankWithTheLeast) {
  Dealer dealer(3, Dealer::Cut::WholeTensors);
  std::vector<int> owners;
  for (const std::int64_t count : {1000000, 10, 20, 30, 0}) {
    const Split split = dealer.deal(count);
    EXPECT_EQ(split.owners(), 1);
    owners.push_back(split.first);
  }
  EXPECT_EQ(owners, (std::vector{0, 1, 2, 1, 2}));
}

TEST(Dealer, BalancesTrainableTensorsApartFromFrozenOnes) {
  Dealer dealer(2, Dealer::Cut::WholeTensors);
  dealer.deal(1000000, Dealer::Use::Frozen);
  EXPECT_NE(dealer.deal(10).first, dealer.deal(10).first);
}

}  // namespace
}  // namespace isograd
