#include "sharding/dealer.h"

#include <algorithm>

namespace isograd {

int idlest(const std::vector<std::int64_t>& loads, int width) {
  std::int64_t surplus = 0;
  std::pair best{surplus, 0};
  for (int first = 1; first + width <= std::ssize(loads); ++first) {
    surplus += loads[first + width - 1] - loads[first - 1];
    best = std::min(best, {surplus, first});
  }
  return best.second;
}

Dealer::Dealer(int ranks, Cut cut) : cut_(cut) {
  loads_.fill(std::vector<std::int64_t>(ranks));
}

Split Dealer::deal(std::int64_t count, Use use) {
  std::vector<std::int64_t>& loads = loads_.at(static_cast<std::size_t>(use));
  const std::int64_t ranks = std::ssize(loads);
  Split split{.count = count, .share = std::max<std::int64_t>(count, 1)};
  if (cut_ == Cut::Slices) {
    const std::int64_t even = (count + (ranks * kVectorElements) - 1) / (ranks * kVectorElements);
    split.share = std::min(split.share, std::max(even * kVectorElements, kShortestShare));
  }
  const int owners = split.owners();
  split.first = idlest(loads, owners);
  for (int rank = split.first; rank < split.first + owners; ++rank) {
    loads[rank] += split.range(rank).size;
  }
  return split;
}

}  // namespace isograd
