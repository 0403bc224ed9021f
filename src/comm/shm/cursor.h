#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "comm/transport.h"
#include "device/bytes.h"

namespace isograd {

/// Walks through runs, some bytes at a time.
class Cursor {
 public:
  explicit Cursor(const ByteSpans& runs) : run_(runs.begin()), end_(runs.end()) {}

  /// The next piece of at most `limit` bytes that lies in one run. Empty at the end.
  ByteSpan take(std::size_t limit) {
    while (run_ != end_ && done_ == run_->bytes) {
      ++run_;
      done_ = 0;
    }
    if (run_ == end_) {
      return {};
    }
    const ByteSpan piece{run_->data == nullptr ? nullptr : run_->data + done_,
                         std::min(limit, run_->bytes - done_)};
    done_ += piece.bytes;
    return piece;
  }

  /// Calls `visit` with each piece of the next `bytes` bytes, and its offset among them.
  template <typename Visit>
  void advance(std::size_t bytes, Visit visit) {
    std::size_t offset = 0;
    for (ByteSpan piece; (piece = take(bytes - offset)).bytes > 0; offset += piece.bytes) {
      visit(piece, offset);
    }
  }

  /// Copies the next `bytes` bytes to where another rank will read them.
  void stage(std::byte* to, std::size_t bytes) {
    advance(bytes, [&](ByteSpan piece, std::size_t offset) {
      if (piece.data == nullptr) {
        std::memset(to + offset, 0, piece.bytes);
      } else if (run_->bytes >= kStreamedBytes) {
        copy_non_temporal(to + offset, piece.data, piece.bytes);
      } else {
        std::memcpy(to + offset, piece.data, piece.bytes);
      }
    });
  }

 private:
  /// An ordinary store first takes its line back from the reader's cache. Between cores that share
  /// no cache, that is slower than a way through memory, which bounds a long run's speed anyway.
  static constexpr std::size_t kStreamedBytes = std::size_t{1} << 20;

  ByteSpans::const_iterator run_;
  ByteSpans::const_iterator end_;
  std::size_t done_ = 0;
};

/// In bytes.
inline std::size_t longest_of(std::span<const ByteSpans> parts) {
  std::size_t longest = 0;
  for (const ByteSpans& runs : parts) {
    std::size_t bytes = 0;
    for (const ByteSpan& run : runs) {
      bytes += run.bytes;
    }
    longest = std::max(longest, bytes);
  }
  return longest;
}

}  // namespace isograd
