#include "pipeline/schedule.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace isograd {
namespace {

/// Runs `lead` forwards, and then a forward and a backward in turn. Micro-batches go through each
/// chunk in rounds of `stages`. An incomplete last round is planned as if it were full, and the
/// missing micro-batches are left out. That cannot cause a deadlock, since it only removes waits.
std::vector<Action> alternate(ScheduleShape shape, int stage, int lead) {
  const int stages = shape.stages;
  const int total = (shape.microbatches + stages - 1) / stages * stages * shape.chunks;
  std::vector<Action> actions;
  const auto add = [&](ActionType type, int index) {
    const int turn = index / stages % shape.chunks;
    const int chunk = type == ActionType::Forward ? turn : shape.chunks - 1 - turn;
    const int microbatch = (index / (stages * shape.chunks) * stages) + (index % stages);
    if (microbatch < shape.microbatches) {
      actions.push_back({type, (chunk * stages) + stage, microbatch});
    }
  };
  lead = std::min(lead, total);
  for (int index = 0; index < total + lead; ++index) {
    if (index < total) {
      add(ActionType::Forward, index);
    }
    if (index >= lead) {
      add(ActionType::Backward, index - lead);
    }
  }
  return actions;
}

/// When an action ends in an ideal run, and then its stage, which breaks ties.
using Moment = std::pair<int, int>;

class IdealRun {
 public:
  /// A backward takes twice as long as a forward, and a transfer takes no time.
  IdealRun(ActionPlanner planner, ScheduleShape shape) : shape_(shape) {
    std::vector<std::vector<Action>> actions;
    actions.reserve(shape.stages);
    for (int stage = 0; stage < shape.stages; ++stage) {
      actions.push_back(planner(shape, stage));
    }
    std::vector<std::size_t> next(shape.stages);
    std::vector<int> clocks(shape.stages);
    for (std::size_t before = SIZE_MAX; std::exchange(before, ends_.size()) != ends_.size();) {
      for (int stage = 0; stage < shape.stages; ++stage) {
        for (std::size_t& index = next[stage]; index < actions[stage].size(); ++index) {
          const Action& action = actions[stage][index];
          if (takes_message(action) && !ends_.contains(key_of(action, sender_of(action)))) {
            break;
          }
          clocks[stage] =
              std::max(clocks[stage], takes_message(action) ? arrival(action).first : 0);
          clocks[stage] += action.type == ActionType::Forward ? 1 : 2;
          ends_[key_of(action, action.virtual_stage)] = {clocks[stage], stage};
        }
      }
    }
  }

  [[nodiscard]] bool takes_message(const Action& action) const {
    return sender_of(action) >= 0 && sender_of(action) < shape_.stages * shape_.chunks;
  }
  [[nodiscard]] Moment arrival(const Action& action) const {
    return ends_.at(key_of(action, sender_of(action)));
  }
  [[nodiscard]] Moment end(const Action& action) const {
    return ends_.at(key_of(action, action.virtual_stage));
  }

 private:
  using Key = std::tuple<ActionType, int, int>;
  static Key key_of(const Action& action, int virtual_stage) {
    return {action.type, virtual_stage, action.microbatch};
  }

  ScheduleShape shape_;
  std::map<Key, Moment> ends_;
};

}  // namespace

std::vector<PlannedReceive> plan_receives(ActionPlanner planner, ScheduleShape shape, int stage) {
  const IdealRun run(planner, shape);
  const std::vector<Action> actions = planner(shape, stage);
  std::vector<PlannedReceive> receives;
  for (const Action& action : actions) {
    if (run.takes_message(action)) {
      const auto later = std::ranges::upper_bound(
          actions, run.arrival(action), {}, [&](const Action& each) { return run.end(each); });
      receives.push_back({action, static_cast<std::size_t>(later - actions.begin())});
    }
  }
  std::ranges::sort(receives, {}, [&](const auto& each) { return run.arrival(each.action); });
  return receives;
}

std::vector<Action> forward_only(ScheduleShape shape, int stage) {
  std::vector<Action> actions = gpipe(shape, stage);
  actions.resize(actions.size() / 2);
  return actions;
}

std::vector<Action> gpipe(ScheduleShape shape, int stage) {
  return alternate(shape, stage, std::numeric_limits<int>::max());
}

std::vector<Action> one_forward_one_backward(ScheduleShape shape, int stage) {
  const int later = shape.stages - 1 - stage;
  return alternate(shape, stage,
                   shape.chunks == 1 ? later : (2 * later) + ((shape.chunks - 1) * shape.stages));
}

std::vector<int> balance_by_weight(std::span<const std::int64_t> weights, int virtual_stages) {
  const int layers = static_cast<int>(weights.size());
  // Each virtual stage takes layers up to `limit`, but leaves one for each later virtual stage. The
  // result is empty if layers are left over.
  const auto fill = [&](std::int64_t limit) {
    std::vector<int> lengths;
    int next = 0;
    for (int later = virtual_stages - 1; later >= 0; --later) {
      const int first = next;
      for (std::int64_t sum = 0; next < layers - later && (sum += weights[next]) <= limit;) {
        ++next;
      }
      lengths.push_back(next - first);
    }
    return next == layers ? lengths : std::vector<int>();
  };
  std::int64_t low = std::ranges::max(weights);
  std::int64_t high = std::reduce(weights.begin(), weights.end());
  while (low < high) {
    const std::int64_t middle = std::midpoint(low, high);
    fill(middle).empty() ? low = middle + 1 : high = middle;
  }
  return fill(low);
}

}  // namespace isograd
