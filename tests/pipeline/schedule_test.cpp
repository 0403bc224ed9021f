#include "pipeline/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <random>

namespace isograd {
namespace {

/// Runs the stages for as long as any can go on, and returns how many actions that took.
int play(const std::vector<std::vector<Action>>& stages, int virtual_stages) {
  std::map<std::pair<ActionType, int>, int> done;
  std::vector<std::size_t> next(stages.size());
  int count = 0;
  for (int before = -1; std::exchange(before, count) != count;) {
    for (std::size_t stage = 0; stage < stages.size(); ++stage) {
      for (; next[stage] < stages[stage].size(); ++next[stage], ++count) {
        const auto [type, virtual_stage, microbatch] = stages[stage][next[stage]];
        const int source = type == ActionType::Forward ? virtual_stage - 1 : virtual_stage + 1;
        const bool arrived =
            source < 0 || source == virtual_stages || done[{type, source}] > microbatch;
        const bool in_order = done[{type, virtual_stage}] == microbatch &&
                              (type == ActionType::Forward ||
                               done[{ActionType::Forward, virtual_stage}] > microbatch);
        if (!arrived || !in_order || virtual_stage % stages.size() != stage ||
            virtual_stage >= virtual_stages) {
          break;
        }
        ++done[{type, virtual_stage}];
      }
    }
  }
  return count;
}

std::vector<std::vector<Action>> plan(ActionPlanner planner, ScheduleShape shape) {
  std::vector<std::vector<Action>> stages;
  while (std::ssize(stages) < shape.stages) {
    stages.push_back(planner(shape, static_cast<int>(stages.size())));
  }
  return stages;
}

int most_in_flight(const std::vector<Action>& actions) {
  int now = 0;
  int most = 0;
  for (const Action& action : actions) {
    most = std::max(most, now += action.type == ActionType::Forward ? 1 : -1);
  }
  return most;
}

TEST(Schedules, AreCompleteAndFreeOfDeadlock) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    const ScheduleShape shape{1 + below(9), 1 + below(4), below(30)};
    const int virtual_stages = shape.stages * shape.chunks;
    for (const ActionPlanner planner : {gpipe, one_forward_one_backward, forward_only}) {
      const auto stages = plan(planner, shape);
      const int each = shape.chunks * shape.microbatches * (planner == forward_only ? 1 : 2);
      ASSERT_EQ(play(stages, virtual_stages), each * shape.stages) << trial;
      ASSERT_TRUE(
          std::ranges::all_of(stages, [&](const auto& s) { return std::ssize(s) == each; }));
    }
  }
}

/// A send or a receive of the message that `taker` needs.
struct BlockingTransfer {
  bool is_send = false;
  Action taker;
};

/// A stage's transfers, in the order in which `ScheduleRunner` starts them.
std::deque<BlockingTransfer> transfers_of(const std::vector<Action>& actions,
                                          const std::vector<PlannedReceive>& receives,
                                          int virtual_stages) {
  const auto exists = [&](int stage) { return stage >= 0 && stage < virtual_stages; };
  std::deque<BlockingTransfer> transfers;
  auto next = receives.begin();
  for (std::size_t index = 0; index < actions.size(); ++index) {
    for (; next != receives.end() && next->before <= index; ++next) {
      transfers.push_back({false, next->action});
    }
    Action taker = actions[index];
    // The action's own message must be among those that have been started.
    EXPECT_EQ(
        std::count_if(receives.begin(), next, [&](auto each) { return each.action == taker; }),
        exists(sender_of(taker)) ? 1 : 0);
    taker.virtual_stage += taker.virtual_stage - sender_of(taker);
    if (exists(taker.virtual_stage)) {
      transfers.push_back({true, taker});
    }
  }
  return transfers;
}

/// Whether all transfers end if each holds up both of its stages until the two meet.
bool all_meet(std::vector<std::deque<BlockingTransfer>> stages) {
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (auto& sender : stages) {
      if (sender.empty() || !sender.front().is_send) {
        continue;
      }
      auto& receiver = stages[sender.front().taker.virtual_stage % stages.size()];
      if (!receiver.empty() && !receiver.front().is_send &&
          receiver.front().taker == sender.front().taker) {
        sender.pop_front();
        receiver.pop_front();
        has_moved = true;
      }
    }
  }
  return std::ranges::all_of(stages, [](const auto& left) { return left.empty(); });
}

TEST(Schedules, AreFreeOfDeadlockWhenSendsBlock) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 300; ++trial) {
    const ScheduleShape shape{2 + below(7), 1 + below(4), below(20)};
    for (const ActionPlanner planner : {gpipe, one_forward_one_backward, forward_only}) {
      std::vector<std::deque<BlockingTransfer>> stages;
      stages.reserve(shape.stages);
      for (int stage = 0; stage < shape.stages; ++stage) {
        stages.push_back(transfers_of(planner(shape, stage), plan_receives(planner, shape, stage),
                                      shape.stages * shape.chunks));
      }
      ASSERT_TRUE(all_meet(stages)) << trial;
    }
  }
}

TEST(Schedules, WouldDeadlockIfEachReceiveStartedOnlyWhenItIsNeeded) {
  std::vector<std::deque<BlockingTransfer>> stages;
  for (const std::vector<Action>& actions : plan(one_forward_one_backward, {2, 1, 4})) {
    std::vector<PlannedReceive> late;
    for (std::size_t index = 0; index < actions.size(); ++index) {
      if (sender_of(actions[index]) == (stages.empty() ? 1 : 0)) {
        late.push_back({actions[index], index});
      }
    }
    stages.push_back(transfers_of(actions, late, 2));
  }
  EXPECT_FALSE(all_meet(stages));
}

TEST(Schedules, TheTestNoticesADeadlock) {
  auto stages = plan(one_forward_one_backward, {2, 1, 3});
  std::swap(stages[0][1], stages[0][2]);
  stages[1] = gpipe({2, 1, 3}, 1);
  EXPECT_LT(play(stages, 2), 12);
}

TEST(Schedules, OneForwardOneBackwardKeepsNoMoreThanTheStagesAfterIt) {
  for (const int microbatches : {8, 100}) {
    for (int stage = 0; stage < 4; ++stage) {
      EXPECT_EQ(most_in_flight(one_forward_one_backward({4, 1, microbatches}, stage)), 4 - stage);
      EXPECT_EQ(most_in_flight(one_forward_one_backward({4, 2, microbatches}, stage)),
                11 - (2 * stage));
      EXPECT_EQ(most_in_flight(gpipe({4, 1, microbatches}, stage)), microbatches);
    }
  }
}

TEST(Balance, MakesTheHeaviestPartAsLightAsItCanBe) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<std::int64_t> weights(3 + (random() % 8));
    std::ranges::generate(weights, [&] { return random() % 3 == 0 ? 1 : random() % 1000; });
    const auto heaviest = [&](std::ptrdiff_t first, std::ptrdiff_t second) {
      const auto at = weights.begin();
      return std::max({std::reduce(at, at + first), std::reduce(at + first, at + second),
                       std::reduce(at + second, weights.end())});
    };
    std::int64_t best = INT64_MAX;
    for (int first = 1; first < std::ssize(weights); ++first) {
      for (int second = first + 1; second < std::ssize(weights); ++second) {
        best = std::min(best, heaviest(first, second));
      }
    }
    const std::vector<int> balance = balance_by_weight(weights, 3);
    ASSERT_GT(std::ranges::min(balance), 0);
    ASSERT_EQ(std::reduce(balance.begin(), balance.end()), std::ssize(weights));
    EXPECT_EQ(heaviest(balance[0], balance[0] + balance[1]), best);
  }
}

}  // namespace
}  // namespace isograd
