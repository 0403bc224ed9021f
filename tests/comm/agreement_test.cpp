#include "comm/agreement.h"

#include <stdexcept>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

struct PaddedRecord {
  std::int8_t small;
  double large;
  bool operator==(const PaddedRecord&) const = default;
};

template <typename Body>
void in_one_call(const Group& group, const Body& body) {
  Internals::comm(group)->run("a test", body);
}

/// Its ranks are numbered unlike the job's.
Group reversed(const Group& world) {
  return world.split(0, -world.rank());
}

TEST(Agreement, RecordsAndListsArriveInRankOrder) {
  run_ranks({3}, [](const Group& world) {
    in_one_call(world, [&](const CallScope& scope) {
      const int rank = world.rank();
      EXPECT_THAT(
          all_gather_value(scope, PaddedRecord{static_cast<std::int8_t>(-rank), rank + 0.5}),
          ElementsAre(PaddedRecord{0, 0.5}, PaddedRecord{-1, 1.5}, PaddedRecord{-2, 2.5}));
      EXPECT_THAT(all_gather_values(scope, std::vector{rank, 10 + rank}),
                  ElementsAre(ElementsAre(0, 10), ElementsAre(1, 11), ElementsAre(2, 12)));
      EXPECT_THAT(all_gather_values(scope, std::vector<int>()),
                  ElementsAre(IsEmpty(), IsEmpty(), IsEmpty()));
    });
  });
}

TEST(Agreement, ABroadcastTextMayHoldAnyBytesOrNone) {
  run_ranks({3}, [](const Group& world) {
    in_one_call(world, [&](const CallScope& scope) {
      const std::string binary("a\0\xff", 3);
      const std::string own = world.rank() == 1 ? binary : world.rank() == 2 ? "" : "a longer text";
      EXPECT_EQ(broadcast_text(scope, own, 1), binary);
      EXPECT_EQ(broadcast_text(scope, own, 2), "");
    });
  });
}

TEST(Agreement, WithoutAFailureAllRanksGetOnlyTheValues) {
  run_ranks({3}, [](const Group& world) {
    in_one_call(world, [&](const CallScope& scope) {
      const Agreement<int> agreement = agree_on_failure(scope, std::nullopt, 7 * world.rank());
      EXPECT_THAT(agreement.values, ElementsAre(0, 7, 14));
      EXPECT_FALSE(agreement.failure);
    });
  });
}

TEST(Agreement, AllRanksLearnWhoFailedAndTheFirstMessage) {
  run_ranks({3}, [](const Group& world) {
    std::optional<LocalFailure> own;
    if (world.rank() < 2) {
      own = LocalFailure{"on " + std::to_string(world.rank()), world.rank() == 1};
    }
    in_one_call(reversed(world), [&](const CallScope& scope) {
      const Agreement<int> agreement = agree_on_failure(scope, own, world.rank());
      EXPECT_THAT(agreement.values, ElementsAre(2, 1, 0));
      ASSERT_TRUE(agreement.failure);
      EXPECT_THAT(agreement.failure->ranks, ElementsAre(1, 0));
      EXPECT_EQ(agreement.failure->first.message, "on 1");
      EXPECT_TRUE(agreement.failure->first.is_usage_error);
    });
  });
}

TEST(Agreement, AFailureCountsEvenWithAnEmptyMessage) {
  run_ranks({2}, [](const Group& world) {
    in_one_call(world, [&](const CallScope& scope) {
      const auto own = world.rank() == 1 ? std::optional(LocalFailure()) : std::nullopt;
      const auto failure = agree_on_failure(scope, own).failure;
      ASSERT_TRUE(failure);
      EXPECT_THAT(failure->ranks, ElementsAre(1));
      EXPECT_FALSE(failure->first.is_usage_error);
    });
  });
}

TEST(Agreement, AllOrNoneThrowsOnEveryRankAndTheJobGoesOn) {
  run_ranks({3}, [](const Group& world) {
    const Group group = reversed(world);
    const auto fail_on_rank_0 = [&] {
      all_or_none(*Internals::comm(group), "open its file", [&] {
        if (world.rank() == 0) {
          throw std::out_of_range("planted");
        }
      });
    };
    if (world.rank() == 0) {
      EXPECT_EQ(error_of<std::out_of_range>(fail_on_rank_0), "planted");
    } else {
      EXPECT_EQ(error_of<UsageError>(fail_on_rank_0), "Rank 0 could not open its file: planted");
    }
    bool has_run = false;
    all_or_none(*Internals::comm(group), "go on", [&] { has_run = true; });
    EXPECT_TRUE(has_run);
  });
}

}  // namespace
}  // namespace isograd::testing
