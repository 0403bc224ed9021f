#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "comm/transport.h"
#include "device/bytes.h"

namespace isograd {

/// A position in a list of `ByteSpan`s, which it treats as one sequence.
class Cursor {
 public:
  explicit Cursor(const ByteSpans& spans) : span_(spans.begin()), end_(spans.end()) {}

  /// Advances by at most `limit` bytes within one span, and returns those bytes. Empty at the end.
  ByteSpan take(std::size_t limit) {
    while (span_ != end_ && done_ == span_->bytes) {
      ++span_;
      done_ = 0;
    }
    if (span_ == end_) {
      return {};
    }
    const ByteSpan slice{span_->data == nullptr ? nullptr : span_->data + done_,
                         std::min(limit, span_->bytes - done_)};
    done_ += slice.bytes;
    return slice;
  }

  /// Advances by `bytes`, and calls `visit` with each contiguous slice of them and its offset among
  /// them.
  template <typename Visit>
  void advance(std::size_t bytes, Visit visit) {
    std::size_t offset = 0;
    for (ByteSpan slice; (slice = take(bytes - offset)).bytes > 0; offset += slice.bytes) {
      visit(slice, offset);
    }
  }

  /// Copies the next `bytes` bytes to where another rank will read them.
  void copy_to(std::byte* to, std::size_t bytes) {
    advance(bytes, [&](ByteSpan slice, std::size_t offset) {
      if (slice.data == nullptr) {
        std::memset(to + offset, 0, slice.bytes);
      } else if (span_->bytes >= kStreamedBytes) {
        copy_non_temporal(to + offset, slice.data, slice.bytes);
      } else {
        std::memcpy(to + offset, slice.data, slice.bytes);
      }
    });
  }

 private:
  /// Spans of this size are copied with non-temporal stores. An ordinary store first takes its
  /// cache line back from the reader. Between cores that share no cache that is slower than going
  /// through memory, which limits a long copy anyway.
  static constexpr std::size_t kStreamedBytes = std::size_t{1} << 20;

  ByteSpans::const_iterator span_;
  ByteSpans::const_iterator end_;
  std::size_t done_ = 0;
};

/// The size in bytes of the largest of `parts`.
inline std::size_t longest_of(std::span<const ByteSpans> parts) {
  std::size_t longest = 0;
  for (const ByteSpans& spans : parts) {
    std::size_t bytes = 0;
    for (const ByteSpan& span : spans) {
      bytes += span.bytes;
    }
    longest = std::max(longest, bytes);
  }
  return longest;
}

}  // namespace isograd
