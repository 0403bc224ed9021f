#include "gradients/plan.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace isograd {
namespace {

std::vector<PlanEntry> random_entries(std::mt19937& random) {
  constexpr std::array kDtypes{at::kFloat, at::kHalf, at::kComplexDouble};
  std::vector<PlanEntry> entries(random() % 40);
  for (std::size_t index = 0; index < entries.size(); ++index) {
    entries[index] = {.parameter = index,
                      .count = static_cast<std::int64_t>(random() % 300),
                      .dtype = kDtypes.at(random() % kDtypes.size()),
                      .regular = random() % 4 != 0};
  }
  return entries;
}

TEST(Plan, GivesEachEntryOneAlignedSlotWithinTheLimit) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<PlanEntry> entries = random_entries(random);
    const auto limit = static_cast<std::int64_t>(1 + (random() % 4000));
    const Plan plan = make_plan(entries, limit);

    std::vector<int> slots(entries.size());
    for (std::size_t index = 0; index < plan.buckets.size(); ++index) {
      const BucketPlan& bucket = plan.buckets[index];
      const auto element_bytes = static_cast<std::int64_t>(c10::elementSize(bucket.dtype));
      ASSERT_FALSE(bucket.slots.empty());
      EXPECT_TRUE(bucket.slots.size() == 1 || bucket.count * element_bytes <= limit);
      std::int64_t end = 0;
      for (const BucketPlan::Slot& slot : bucket.slots) {
        const PlanEntry& entry = entries[slot.parameter];
        ++slots[slot.parameter];
        EXPECT_EQ(entry.dtype, bucket.dtype);
        EXPECT_EQ(entry.count, slot.count);
        EXPECT_GE(slot.offset, end);
        EXPECT_EQ(slot.offset * element_bytes % 64, 0);
        EXPECT_TRUE(entry.regular || index >= plan.early);
        end = slot.offset + slot.count;
      }
      EXPECT_EQ(end, bucket.count);
      if (index > 0 && index < plan.early) {
        EXPECT_LT(plan.buckets[index - 1].slots.back().parameter, bucket.slots.back().parameter);
      }
    }
    EXPECT_EQ(slots, std::vector<int>(entries.size(), 1));
  }
}

TEST(Plan, SendsAllRegularBucketsButTheLastEarly) {
  const std::vector<PlanEntry> entries{{0, 16, at::kFloat, true},
                                       {1, 16, at::kFloat, false},
                                       {2, 16, at::kFloat, true},
                                       {3, 16, at::kFloat, true}};
  const Plan plan = make_plan(entries, 128);
  ASSERT_EQ(plan.buckets.size(), 3);
  EXPECT_EQ(plan.early, 1);
  EXPECT_EQ(plan.buckets[0].slots, (std::vector<BucketPlan::Slot>{{0, 0, 16}, {2, 16, 16}}));
  EXPECT_EQ(plan.buckets[2].slots, (std::vector<BucketPlan::Slot>{{1, 0, 16}}));
}

TEST(Plan, KeepsDevicesApartAndSendsADevicesLastBucketEarlyIfItIsNotAlone) {
  const c10::Device gpu(c10::kCUDA, 0);
  const std::vector<PlanEntry> entries{
      {0, 16, at::kFloat, true, gpu}, {1, 16, at::kFloat, true}, {2, 16, at::kFloat, true, gpu}};
  const Plan plan = make_plan(entries, 1024);
  ASSERT_EQ(plan.buckets.size(), 2);
  EXPECT_EQ(plan.buckets[1].device, gpu);
  EXPECT_EQ(plan.buckets[1].slots.size(), 2);
  EXPECT_EQ(plan.early, 2);
  EXPECT_EQ(make_plan(std::span(entries).first(1), 1024).early, 0);
}

}  // namespace
}  // namespace isograd
