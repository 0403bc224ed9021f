#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "gradients/plan.h"

namespace isograd {
namespace {

using ::testing::ElementsAre;

/// Each parameter fills a bucket, so a plan is an order of parameters.
BucketPlanner planner_for(const std::vector<bool>& sharded) {
  std::vector<PlanEntry> entries;
  entries.reserve(sharded.size());
  for (const bool each : sharded) {
    entries.push_back({.parameter = entries.size(), .count = 16, .regular = true, .sharded = each});
  }
  return {entries, 64};
}

/// `usages` has a letter for each parameter: r for regular, i for irregular, and - for unused.
bool observe(BucketPlanner& planner, const std::string& usages,
             const std::vector<std::int32_t>& order = {}) {
  using Usage = BucketPlanner::Usage;
  return planner.observe(
      [&](std::size_t index) {
        return usages[index] == 'r'   ? Usage::Regular
               : usages[index] == 'i' ? Usage::Irregular
                                      : Usage::Unused;
      },
      [&] {
        EXPECT_FALSE(order.empty()) << "The order is a collective, and no parameter is new.";
        return order;
      });
}

std::vector<std::size_t> order_of(const BucketPlanner& planner) {
  std::vector<std::size_t> parameters;
  for (const BucketPlan& bucket : planner.plan().buckets) {
    parameters.push_back(bucket.slots.at(0).parameter);
  }
  return parameters;
}

TEST(Planner, GivesSlotsOnlyToUsedParametersInTheOrderOfArrival) {
  BucketPlanner planner = planner_for({false, false, false, false});
  EXPECT_THAT(order_of(planner), ElementsAre());
  EXPECT_TRUE(observe(planner, "r-rr", {1, 0, 2, 0}));
  EXPECT_THAT(order_of(planner), ElementsAre(3, 0, 2));
  EXPECT_EQ(planner.plan().early, 2);
  EXPECT_FALSE(observe(planner, "r-rr"));
}

TEST(Planner, PutsANewWholeGradientLastAndANewShardedOneInItsPlace) {
  for (const bool sharded : {false, true}) {
    BucketPlanner planner = planner_for({sharded, sharded, sharded});
    observe(planner, "rr-", {1, 0, 0});
    EXPECT_TRUE(observe(planner, "rrr", {2, 1, 0}));
    EXPECT_EQ(order_of(planner),
              (sharded ? std::vector<std::size_t>{2, 1, 0} : std::vector<std::size_t>{1, 0, 2}));
  }
}

TEST(Planner, ForgivesOneMissButNotTwo) {
  for (const bool sharded : {false, true}) {
    BucketPlanner planner = planner_for({sharded, sharded, sharded});
    observe(planner, "rrr", {0, 1, 2});
    EXPECT_TRUE(observe(planner, "irr"));
    EXPECT_THAT(order_of(planner), ElementsAre(1, 2, 0));
    EXPECT_TRUE(observe(planner, "rrr"));
    EXPECT_THAT(order_of(planner), ElementsAre(0, 1, 2));
    EXPECT_TRUE(observe(planner, "-rr"));
    EXPECT_FALSE(observe(planner, "rrr"));
    EXPECT_THAT(order_of(planner), ElementsAre(1, 2, 0));
  }
}

TEST(Planner, LearnsNothingFromAStepWithoutGradients) {
  BucketPlanner planner = planner_for({false, false, false});
  observe(planner, "rrr", {0, 1, 2});
  EXPECT_FALSE(observe(planner, "---"));
  EXPECT_EQ(planner.plan().early, 2);
}

TEST(Planner, LearnsNothingAboutShardedGradientsFromAStepWithWholeOnesAlone) {
  BucketPlanner planner = planner_for({true, true, false});
  observe(planner, "rrr", {0, 1, 2});
  const std::size_t early = planner.plan().early;
  for (const char* usages : {"--r", "rrr", "--r", "rrr"}) {
    EXPECT_FALSE(observe(planner, usages));
  }
  EXPECT_EQ(planner.plan().early, early);
}

TEST(Planner, GuessesTheReverseOrder) {
  BucketPlanner planner = planner_for({true, true, true, true});
  for (const std::size_t parameter : {0, 1, 3}) {
    planner.guess(parameter);
  }
  EXPECT_THAT(order_of(planner), ElementsAre(3, 1, 0));
  EXPECT_EQ(planner.plan().early, 2);
}

TEST(Planner, CanForbidEarlyBuckets) {
  BucketPlanner planner = planner_for({false, false, false});
  observe(planner, "rrr", {0, 1, 2});
  planner.plan_for_hook();
  EXPECT_FALSE(observe(planner, "rrr"));
  EXPECT_EQ(planner.plan().early, 0);
}

TEST(Plan, KeepsWholeAndShardedGradientsApart) {
  const std::vector<PlanEntry> entries{{.parameter = 0, .count = 1, .sharded = true},
                                       {.parameter = 1, .count = 1},
                                       {.parameter = 2, .count = 1, .sharded = true}};
  const Plan plan = make_plan(entries, 1024);
  ASSERT_EQ(plan.buckets.size(), 2);
  for (const BucketPlan& bucket : plan.buckets) {
    EXPECT_EQ(bucket.slots.size(), bucket.sharded ? 2 : 1);
  }
}

}  // namespace
}  // namespace isograd
