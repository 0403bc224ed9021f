#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/descriptor.h"
#include "base/process.h"
#include "comm/shm/free_ranges.h"

namespace isograd {

/// A range of whole pages in a rank's shared file.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

std::size_t page_bytes();
constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// Owns a mapping of an extent.
class Mapping {
 public:
  enum class Access : std::uint8_t { Read, ReadWrite };

  /// When its pages enter the page table.
  enum class Paging : std::uint8_t { AtOnce, AtFirstUse };

  Mapping() = default;
  Mapping(int file, Extent extent, Access access, Paging paging = Paging::AtOnce);
  /// Zeroed memory of this process alone.
  explicit Mapping(std::size_t bytes);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] Extent extent() const { return extent_; }
  explicit operator bool() const { return data_ != nullptr; }

  /// Maps more of the file, perhaps at another address.
  void grow(std::size_t bytes);
  /// Puts the pages in the place of those at `address`, whose owner then has to unmap them.
  void replace(std::byte* address) &&;

 private:
  std::byte* data_ = nullptr;
  Extent extent_;
};

/// The part of a range of bytes that lies in a rank's shared file.
struct Location {
  /// Where the part starts in the range, and in the file.
  std::uint64_t skipped = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// This rank's shared memory: one nameless file that the other ranks of the host can map. A new
/// block may take the offsets of a freed one, so the file stays short. Thread-safe.
class Heap {
 public:
  Heap();

  [[nodiscard]] int file() const { return file_.get(); }
  /// A zeroed block whose pages are reserved. Throws an `Error` if there is not enough memory.
  Mapping allocate(std::size_t bytes);
  /// A block with no pages yet. A part of it can be used once `reserve` has given it some.
  Mapping allocate_sparse(std::size_t bytes);
  /// Throws an `Error` if there is not enough memory.
  void reserve(Extent extent) const;
  /// Gives those pages back, also from the peers' mappings.
  void unreserve(Extent extent) const;
  /// Frees a block that no peer will read any more. Does nothing in a forked child.
  void free(Mapping block);
  /// Frees `blocks` once `unread` returns true. That is checked now and at each later allocation.
  void free_when(std::vector<Mapping> blocks, std::function<bool()> unread);

  /// Moves whole pages of private memory into the file. They keep their address and their values,
  /// but no other thread may write to them meanwhile. Throws an `Error` if there is no memory.
  void overlay(std::byte* pages, std::size_t bytes);
  /// Makes those pages private again, with zeros in them. Does nothing in a forked child.
  void remove_overlay(std::byte* pages);

  /// The first part of the range that lies in one block or overlay. It is empty if there is none.
  Location locate(const void* data, std::size_t bytes);

 private:
  struct Retired {
    std::vector<Mapping> blocks;
    std::function<bool()> unread;
  };

  void sweep();
  Mapping make_block(std::size_t bytes, Mapping::Paging paging);
  void add_block(const std::byte* address, Extent extent);
  Extent remove_block(const std::byte* address);
  void return_range(Extent extent);

  Origin origin_;
  Descriptor file_;
  std::mutex mutex_;
  FreeRanges unused_{UINT64_MAX};
  std::map<std::uintptr_t, Extent> blocks_;
  std::vector<Retired> retired_;
};

}  // namespace isograd
