#pragma once

#include <algorithm>
#include <cstdint>

namespace isograd {

/// How a tensor's elements, in row-major order, are divided among ranks: `first` owns the first
/// `shard_size` of them, the next rank the next, and so on until none are left.
struct ShardSpec {
  struct Range {
    std::int64_t begin = 0;
    std::int64_t size = 0;
  };

  std::int64_t count = 0;
  /// Positive.
  std::int64_t shard_size = 1;
  int first = 0;

  /// How many ranks own a range. A tensor with no elements has one owner too.
  [[nodiscard]] int owners() const {
    return static_cast<int>(std::max<std::int64_t>((count + shard_size - 1) / shard_size, 1));
  }
  [[nodiscard]] bool is_owner(int rank) const { return rank >= first && rank < first + owners(); }
  [[nodiscard]] Range range(int rank) const {
    if (!is_owner(rank)) {
      return {};
    }
    const std::int64_t begin = (rank - first) * shard_size;
    return {begin, std::min(shard_size, count - begin)};
  }
  bool operator==(const ShardSpec&) const = default;
};

}  // namespace isograd
