#pragma once

// A frame is one message as it crosses a connection. Its head holds everything but the tensors'
// bytes, which follow as blobs, so that they need not be copied into a buffer. In order:
// 1. The size of the head, and the number of blobs.
// 2. The size of each blob.
// 3. The head.
// 4. The blobs.
//
// The numbers have 64 bits, in the byte order that all supported hosts share.

#include <c10/core/Allocator.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace isograd::rpc {

inline constexpr std::uint64_t kHeadLimit = std::uint64_t{1} << 30;
inline constexpr std::uint64_t kBlobCountLimit = std::uint64_t{1} << 20;
inline constexpr std::uint64_t kFrameLimit = std::uint64_t{64} << 30;

/// Within a host, a blob of at least `kSharedBlobBytes` passes through a ring of slots in shared
/// memory. The socket carries one byte for each slot that was filled, and one back when it is free.
inline constexpr std::size_t kSharedBlobBytes = std::size_t{64} << 10;
inline constexpr std::size_t kSlotBytes = std::size_t{256} << 10;
inline constexpr std::size_t kSlots = 8;

using Bytes = std::span<const std::byte>;

/// A frame to send. It does not own the memory of its blobs.
struct OutgoingFrame {
  std::string head;
  std::vector<Bytes> blobs;

  /// The bytes of the head and the blobs. Throws a `UsageError` if the frame is beyond a limit.
  [[nodiscard]] std::uint64_t checked_size() const;
  /// The numbers that come before the head.
  [[nodiscard]] std::vector<std::uint64_t> prefix() const;
};

struct Blob {
  c10::DataPtr data;
  std::size_t size = 0;
};

/// A frame that has been received.
struct Frame {
  std::string head;
  std::vector<Blob> blobs;
};

/// Cuts a stream of bytes into frames.
class FrameReader {
 public:
  FrameReader() { restart(); }
  FrameReader(const FrameReader&) = delete;
  FrameReader& operator=(const FrameReader&) = delete;
  ~FrameReader() = default;

  /// The buffer into which the caller must read the next bytes. Never empty.
  [[nodiscard]] std::span<std::byte> space() const { return space_; }
  /// The size of the blob that is being read, or zero outside a blob.
  [[nodiscard]] std::size_t blob_size() const;
  /// Reports that `count` bytes were written to `space`, and returns the frame if it is now
  /// complete. Throws for a frame beyond a limit, before allocating memory for it.
  std::optional<Frame> advance(std::size_t count);

 private:
  enum class Section : std::uint8_t { Counts, Sizes, Head, Blob };

  void restart();

  Section section_ = Section::Counts;
  std::span<std::byte> space_;
  std::array<std::uint64_t, 2> counts_{};
  std::vector<std::uint64_t> sizes_;
  Frame frame_;
};

}  // namespace isograd::rpc
