#include "job/deadlock.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace isograd {
namespace {

bool holds_up(const BlockedThread& other, int waiter, const WaitTarget& target) {
  const auto progress = other.progress.find(target.comm);
  return progress != other.progress.end() && is_behind(progress->second, waiter, target);
}

std::string describe(const std::map<int, BlockedThread>& blocked, std::vector<int> cycle) {
  std::ranges::sort(cycle);
  std::string message = "Ranks wait for each other in different calls: ";
  for (const int rank : cycle) {
    message += text(rank == cycle.front() ? "" : "; ", "rank ", rank, " is in ",
                    blocked.at(rank).target.call);
  }
  return message +
         ". Every rank must make the same calls in the same order. If the ranks have different "
         "numbers of batches, use join.";
}

}  // namespace

bool is_behind(const Progress& progress, int waiter, const WaitTarget& target) {
  if (target.counted == Counted::Collectives) {
    return progress.collectives < target.count;
  }
  const auto& calls = target.counted == Counted::Sends ? progress.sends : progress.receives;
  return (calls.contains(waiter) ? calls.at(waiter) : 0) < target.count;
}

std::optional<std::string> find_deadlock(const std::map<int, BlockedThread>& blocked, int start) {
  std::vector<int> path{start};
  std::vector<std::size_t> next_edge{0};
  std::set<int> seen{start};
  while (!path.empty()) {
    const WaitTarget& target = blocked.at(path.back()).target;
    if (next_edge.back() == target.ranks.size()) {
      path.pop_back();
      next_edge.pop_back();
      continue;
    }
    const int rank = target.ranks[next_edge.back()++];
    const auto other = blocked.find(rank);
    if (other == blocked.end() || !holds_up(other->second, path.back(), target)) {
      continue;
    }
    if (const auto earlier = std::ranges::find(path, rank); earlier != path.end()) {
      return describe(blocked, {earlier, path.end()});
    }
    if (seen.insert(rank).second) {
      path.push_back(rank);
      next_edge.push_back(0);
    }
  }
  return std::nullopt;
}

}  // namespace isograd
