#include "elastic/ownership.h"

#include <algorithm>
#include <utility>

namespace isograd::elastic {

std::vector<int> choose_backups(std::span<const std::string> hosts) {
  const auto size = static_cast<int>(hosts.size());
  std::vector<int> backups(size);
  std::vector<int> copies(size);
  for (int rank = 0; rank < size; ++rank) {
    const auto cost = [&](int other) {
      return std::pair(hosts[other] == hosts[rank], copies[other]);
    };
    int best = (rank + 1) % size;
    for (int distance = 2; distance < size; ++distance) {
      if (const int other = (rank + distance) % size; cost(other) < cost(best)) {
        best = other;
      }
    }
    backups[rank] = best;
    ++copies[best];
  }
  return backups;
}

std::optional<std::vector<Holding>> cover(Range wanted, std::span<const Holding> holdings,
                                          int rank) {
  std::vector<Holding> parts;
  const std::int64_t end = wanted.begin + wanted.size;
  for (std::int64_t next = wanted.begin; next < end;) {
    const Holding* best = nullptr;
    std::int64_t stop = end;
    // Ranks prefer different senders, so that those share the work.
    const auto order = [&](const Holding& each) { return std::pair(each.rank < rank, each.rank); };
    for (const Holding& each : holdings) {
      if (contains(each.range, {next, 1}) && (best == nullptr || order(each) < order(*best))) {
        best = &each;
      } else if (each.rank == rank && each.range.begin > next) {
        stop = std::min(stop, each.range.begin);
      }
    }
    if (best == nullptr) {
      return std::nullopt;
    }
    stop = std::min(stop, best->range.begin + best->range.size);
    parts.push_back({best->rank, {next, stop - next}});
    next = stop;
  }
  return parts;
}

}  // namespace isograd::elastic
