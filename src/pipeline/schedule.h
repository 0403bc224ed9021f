#pragma once

// When each stage runs what. With 3 stages and 4 micro-batches, 1F1B gives
//
//   stage 0   F0 F1 F2       B0 F3 B1    B2    B3
//   stage 1      F0 F1    B0 F2 B1 F3 B2    B3
//   stage 2         F0 B0 F1 B1 F2 B2 F3 B3
//
// The model is a chain of virtual stages, of which number `v` runs on stage `v % stages`.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace isograd {

enum class ActionType : std::uint8_t { Forward, Backward };

struct Action {
  ActionType type = ActionType::Forward;
  int virtual_stage = 0;
  int microbatch = 0;
  bool operator==(const Action&) const = default;
};

struct ScheduleShape {
  int stages = 1;
  /// Virtual stages per stage.
  int chunks = 1;
  int microbatches = 0;
};

/// One stage's actions. Each virtual stage takes the micro-batches in order, in both directions.
/// The stages cannot deadlock if a send never waits, or if they keep to `plan_receives`.
std::vector<Action> forward_only(ScheduleShape shape, int stage);
std::vector<Action> gpipe(ScheduleShape shape, int stage);
/// With several chunks, this is the interleaved schedule.
std::vector<Action> one_forward_one_backward(ScheduleShape shape, int stage);

using ActionPlanner = std::vector<Action> (*)(ScheduleShape, int stage);

/// The virtual stage whose message an action takes. It is out of range if there is none.
inline int sender_of(const Action& action) {
  return action.virtual_stage + (action.type == ActionType::Forward ? -1 : 1);
}

struct PlannedReceive {
  /// The action that takes the message.
  Action action;
  /// The receive starts before the stage's action with this index has sent its result.
  std::size_t before = 0;
};

/// When a stage starts its receives, in order, if a send waits for its receive. Every stage then
/// makes its transfers in the order in which an ideal run produces the messages, so the earliest
/// transfer can always go ahead, and a receive starts as soon as its message is due.
std::vector<PlannedReceive> plan_receives(ActionPlanner planner, ScheduleShape shape, int stage);

/// The number of layers in each virtual stage, at least one, such that the heaviest virtual stage
/// is as light as it can be. Needs at least as many layers as virtual stages.
std::vector<int> balance_by_weight(std::span<const std::int64_t> weights, int virtual_stages);

}  // namespace isograd
