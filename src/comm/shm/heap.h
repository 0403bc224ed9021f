#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/descriptor.h"
#include "base/process.h"

namespace isograd {

/// A range of whole pages in a rank's shared file.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Owns a mapping of an extent.
class Mapping {
 public:
  enum class Access : std::uint8_t { Read, ReadWrite };

  Mapping() = default;
  Mapping(int file, Extent extent, Access access);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] Extent extent() const { return extent_; }
  explicit operator bool() const { return data_ != nullptr; }

 private:
  std::byte* data_ = nullptr;
  Extent extent_;
};

/// Where some bytes lie in a rank's shared file.
struct Location {
  Extent block;
  std::uint64_t start = 0;
  /// How many blocks the rank has freed. A change tells its peers to drop their old mappings.
  std::uint64_t frees = 0;
};

/// This rank's shared memory: one nameless file that the other ranks of the host can map. A new
/// block may take the offsets of a freed one, so the file stays short. Thread-safe.
class Heap {
 public:
  Heap();

  [[nodiscard]] int file() const { return file_.get(); }
  /// A zeroed block whose pages are reserved. Throws an `Error` if there is not enough memory.
  Mapping allocate(std::size_t bytes);
  /// Frees a block that no peer will read any more. Does nothing in a forked child.
  void free(Mapping block);
  /// Frees `blocks` once `unread` returns true. That is checked now and at each later allocation.
  void free_when(std::vector<Mapping> blocks, std::function<bool()> unread);
  /// Where the range lies in the file. Empty unless all of it lies in one block.
  std::optional<Location> locate(const void* data, std::size_t bytes);

 private:
  struct Retired {
    std::vector<Mapping> blocks;
    std::function<bool()> unread;
  };

  void sweep();
  Extent take_range(std::uint64_t bytes);
  void return_range(Extent extent);

  Origin origin_;
  Descriptor file_;
  std::mutex mutex_;
  /// The end of each unused range of the file, by its start. No two are adjacent.
  std::map<std::uint64_t, std::uint64_t> unused_{{0, UINT64_MAX}};
  std::uint64_t frees_ = 0;
  std::map<std::uintptr_t, Extent> blocks_;
  std::vector<Retired> retired_;
};

}  // namespace isograd
