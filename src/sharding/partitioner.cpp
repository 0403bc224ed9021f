#include "sharding/partitioner.h"

#include <algorithm>

namespace isograd {

int least_loaded(const std::vector<std::int64_t>& loads, int width) {
  std::int64_t surplus = 0;
  std::pair best{surplus, 0};
  for (int first = 1; first + width <= std::ssize(loads); ++first) {
    surplus += loads[first + width - 1] - loads[first - 1];
    best = std::min(best, {surplus, first});
  }
  return best.second;
}

Partitioner::Partitioner(int ranks, Cut cut) : cut_(cut) {
  loads_.fill(std::vector<std::int64_t>(ranks));
}

ShardSpec Partitioner::assign(std::int64_t count, Use use) {
  std::vector<std::int64_t>& loads = loads_.at(static_cast<std::size_t>(use));
  const std::int64_t ranks = std::ssize(loads);
  ShardSpec spec{.count = count, .shard_size = std::max<std::int64_t>(count, 1)};
  if (cut_ == Cut::Slices) {
    const std::int64_t even = (count + (ranks * kVectorElements) - 1) / (ranks * kVectorElements);
    spec.shard_size = std::min(spec.shard_size, std::max(even * kVectorElements, kMinShardSize));
  }
  const int owners = spec.owners();
  spec.first = least_loaded(loads, owners);
  for (int rank = spec.first; rank < spec.first + owners; ++rank) {
    loads[rank] += spec.range(rank).size;
  }
  return spec;
}

}  // namespace isograd
