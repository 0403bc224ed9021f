#include "rpc/frame.h"

#include <c10/core/CPUAllocator.h>
#include <isograd/error.h>

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace isograd::rpc {
namespace {

void check_limit(std::uint64_t value, std::uint64_t limit, const char* what) {
  if (value > limit) {
    throw UsageError(text("A message has ", value, " ", what, ", but the limit is ", limit,
                          ". Send it in parts."));
  }
}

void check_counts(std::uint64_t head, std::uint64_t blobs) {
  check_limit(head, kHeadLimit, "bytes outside its tensors");
  check_limit(blobs, kBlobCountLimit, "tensors");
}

std::uint64_t total_of(std::uint64_t head, std::span<const std::uint64_t> sizes) {
  std::uint64_t total = head;
  for (const std::uint64_t size : sizes) {
    check_limit(size, kFrameLimit, "bytes in one tensor");
    total += size;
  }
  check_limit(total, kFrameLimit, "bytes");
  return total;
}

}  // namespace

std::uint64_t OutgoingFrame::checked_size() const {
  check_counts(head.size(), blobs.size());
  const std::vector<std::uint64_t> numbers = prefix();
  return total_of(head.size(), std::span(numbers).subspan(2));
}

std::vector<std::uint64_t> OutgoingFrame::prefix() const {
  std::vector<std::uint64_t> numbers{head.size(), blobs.size()};
  for (const Bytes blob : blobs) {
    numbers.push_back(blob.size());
  }
  return numbers;
}

void FrameReader::restart() {
  section_ = Section::Counts;
  space_ = std::as_writable_bytes(std::span(counts_));
}

std::size_t FrameReader::blob_size() const {
  return section_ == Section::Blob ? frame_.blobs.back().size : 0;
}

std::optional<Frame> FrameReader::advance(std::size_t count) {
  space_ = space_.subspan(count);
  while (space_.empty()) {
    if (section_ == Section::Counts) {
      check_counts(counts_[0], counts_[1]);
      section_ = Section::Sizes;
      sizes_.resize(counts_[1]);
      space_ = std::as_writable_bytes(std::span(sizes_));
    } else if (section_ == Section::Sizes) {
      total_of(counts_[0], sizes_);
      section_ = Section::Head;
      frame_.head.resize(counts_[0]);
      space_ = std::as_writable_bytes(std::span(frame_.head));
    } else if (frame_.blobs.size() < sizes_.size()) {
      section_ = Section::Blob;
      const std::size_t size = sizes_[frame_.blobs.size()];
      frame_.blobs.push_back({c10::GetCPUAllocator()->allocate(size), size});
      space_ = {static_cast<std::byte*>(frame_.blobs.back().data.get()), size};
    } else {
      restart();
      return std::exchange(frame_, {});
    }
  }
  return std::nullopt;
}

}  // namespace isograd::rpc
