#pragma once

#include <algorithm>
#include <cstdint>

namespace isograd {

/// How a tensor's elements, in row-major order, are divided among ranks: `first` owns the first
/// `share` of them, the next rank the next, and so on until none are left.
struct Split {
  struct Range {
    std::int64_t begin = 0;
    std::int64_t size = 0;
  };

  std::int64_t count = 0;
  /// Positive.
  std::int64_t share = 1;
  int first = 0;

  /// How many ranks own a part. A tensor with no elements has one owner too.
  [[nodiscard]] int owners() const {
    return static_cast<int>(std::max<std::int64_t>((count + share - 1) / share, 1));
  }
  [[nodiscard]] bool is_owner(int rank) const { return rank >= first && rank < first + owners(); }
  [[nodiscard]] Range range(int rank) const {
    if (!is_owner(rank)) {
      return {};
    }
    const std::int64_t begin = (rank - first) * share;
    return {begin, std::min(share, count - begin)};
  }
  bool operator==(const Split&) const = default;
};

}  // namespace isograd
