#pragma once

// Which ranks keep which elements of the training state. All of it is pure.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/shard_spec.h"

namespace isograd::elastic {

using Range = ShardSpec::Range;

/// For each rank, the rank that keeps a second copy of its shards: one on another host if there is
/// any, and of those one that has the fewest copies so far. A single rank gets itself.
std::vector<int> choose_backups(std::span<const std::string> hosts);

/// A range of a tensor, and a rank that has it.
struct Holding {
  int rank = 0;
  Range range;
};

/// Divides `wanted` into consecutive parts that each lie within one of `holdings`. It takes from
/// `rank` itself what it can. Nothing if some element is in none.
std::optional<std::vector<Holding>> cover(Range wanted, std::span<const Holding> holdings,
                                          int rank);

inline bool contains(Range outer, Range inner) {
  return outer.begin <= inner.begin && inner.begin + inner.size <= outer.begin + outer.size;
}

inline bool is_same(Range one, Range other) {
  return one.begin == other.begin && one.size == other.size;
}

}  // namespace isograd::elastic
