#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "comm/shm/segment.h"

namespace isograd {

/// A range of bytes.
struct ByteRange {
  std::size_t start = 0;
  std::size_t bytes = 0;

  /// The `index`th slice of `length` bytes, which is short or empty at the end.
  [[nodiscard]] ByteRange slice(std::size_t index, std::size_t length) const {
    const std::size_t skipped = std::min(index * length, bytes);
    return {start + skipped, std::min(length, bytes - skipped)};
  }
  /// One of `ranks` shares, cut at cache lines.
  [[nodiscard]] ByteRange share(int rank, int ranks) const {
    const std::size_t lines = (bytes + ShmSegment::kLine - 1) / ShmSegment::kLine;
    return slice(rank, (lines + ranks - 1) / ranks * ShmSegment::kLine);
  }
};

/// How many slices of `length` make up `bytes`. At least one, so that an empty call compares
/// signatures too.
inline std::size_t rounds_for(std::size_t bytes, std::size_t length) {
  return std::max<std::size_t>((bytes + length - 1) / length, 1);
}

/// Unlike `memcpy`, accepts the null pointer of an empty tensor.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes != 0) {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace isograd
