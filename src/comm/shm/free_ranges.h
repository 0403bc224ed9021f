#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>

namespace isograd {

/// The unused parts of a range of offsets. It hands out the lowest that fits, so that use stays
/// dense.
class FreeRanges {
 public:
  explicit FreeRanges(std::uint64_t bytes) : ends_{{0, bytes}} {}

  /// The start of `bytes` offsets, if there is room.
  std::optional<std::uint64_t> take(std::uint64_t bytes) {
    const auto first_fit = std::ranges::find_if(
        ends_, [&](const auto& range) { return range.second - range.first >= bytes; });
    if (first_fit == ends_.end()) {
      return std::nullopt;
    }
    const auto [begin, end] = *first_fit;
    ends_.erase(first_fit);
    if (begin + bytes < end) {
      ends_.emplace(begin + bytes, end);
    }
    return begin;
  }

  void give_back(std::uint64_t begin, std::uint64_t bytes) {
    std::uint64_t end = begin + bytes;
    if (const auto after = ends_.extract(end)) {
      end = after.mapped();
    }
    const auto next = ends_.lower_bound(begin);
    const bool extends_earlier = next != ends_.begin() && std::prev(next)->second == begin;
    ends_[extends_earlier ? std::prev(next)->first : begin] = end;
  }

  /// The end of each unused range, by its start. No two are adjacent.
  [[nodiscard]] const std::map<std::uint64_t, std::uint64_t>& ends() const { return ends_; }

 private:
  std::map<std::uint64_t, std::uint64_t> ends_;
};

}  // namespace isograd
