#include "elastic/ownership.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace isograd::elastic {
namespace {

using ::testing::ElementsAre;

std::vector<int> backups_on(const std::vector<std::string>& hosts) {
  return choose_backups(hosts);
}

TEST(Backups, AreOnAnotherRankAndOnAnotherHostIfThereIsOne) {
  EXPECT_THAT(backups_on({"a"}), ElementsAre(0));
  EXPECT_THAT(backups_on({"a", "a", "a"}), ElementsAre(1, 2, 0));
  EXPECT_THAT(backups_on({"a", "a", "b", "b"}), ElementsAre(2, 3, 0, 1));
  EXPECT_THAT(backups_on({"a", "a", "a", "b"}), ElementsAre(3, 3, 3, 0));
}

TEST(Cover, TakesFromTheRankItselfWhatItCanAndFindsAGap) {
  const std::vector<Holding> holdings{{0, {0, 100}}, {1, {40, 20}}, {2, {120, 10}}};
  std::vector<std::int64_t> flat;
  const std::vector<Holding> parts = cover({10, 80}, holdings, 1).value();
  for (const auto& [rank, range] : parts) {
    flat.insert(flat.end(), {rank, range.begin, range.size});
  }
  EXPECT_THAT(flat, ElementsAre(0, 10, 30, 1, 40, 20, 0, 60, 30));
  EXPECT_FALSE(cover({90, 35}, holdings, 2));
}

}  // namespace
}  // namespace isograd::elastic
