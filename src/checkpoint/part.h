#pragma once

// A part is one rank's safetensors file. Its metadata has a checksum for each block of each tensor,
// and the manifest has one for its header, so a reader can verify any range by itself.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "base/progress_line.h"
#include "checkpoint/catalog.h"
#include "checkpoint/files.h"
#include "checkpoint/safetensors.h"

namespace isograd::checkpoint {

/// What the manifest records of a part: the file's size, and the checksum of its header.
struct PartDigest {
  std::int64_t bytes = 0;
  std::string checksum;
};

/// The elements of a stored tensor that one rank can write: all of them, or its shard.
struct WriteItem {
  StoredTensor stored;
  at::Tensor tensor;
  /// Which of the stored elements is the first of `tensor`.
  std::int64_t origin = 0;
  /// Whether `tensor` is a flat copy of just the range to write, which nothing will change.
  bool is_snapshot = false;

  /// The size of `rank`'s range.
  [[nodiscard]] std::int64_t bytes_for(int rank) const {
    return stored.spec.range(rank).size * stored.item_bytes();
  }
};
using WriteItems = std::map<std::string, WriteItem>;

/// An item of which `rank` writes all. Throws a `UsageError`, naming `key`, if it cannot be stored.
WriteItem whole_item(const at::Tensor& tensor, int rank, const std::string& key);
/// Throws a `UsageError` if the key is taken.
void add_item(WriteItems& items, const std::string& key, WriteItem item);

/// The checksums of all blocks of an item that has the whole tensor, joined.
std::string block_checksums(const WriteItem& item);

/// Writes `rank`'s range of each item to a new file, durably and one block at a time.
PartDigest write_part(const Path& path, int rank, const WriteItems& items, ProgressLine& progress);

/// Takes consecutive elements, flat and on the CPU, with the index of the first in the stored
/// tensor. They are valid during the call.
using ElementSink = std::function<void(std::int64_t index, const at::Tensor& elements)>;

/// Opens the file, and checks only its size.
File open_part(const Path& path, const PartDigest& digest);

class PartReader {
 public:
  /// Reads and verifies the header.
  PartReader(const Path& path, int rank, const PartDigest& digest);

  [[nodiscard]] const Path& path() const { return file_.path(); }
  /// Zero if the part has nothing under `key`.
  [[nodiscard]] std::int64_t bytes_under(const std::string& key) const;
  /// Verifies the elements in `range` that this part has, and passes them to `sink`, if there is
  /// one. The part's rank must be an owner.
  void read(const std::string& key, const StoredTensor& stored, ShardSpec::Range range,
            const ElementSink& sink) const;

 private:
  File file_;
  int rank_;
  SafetensorsHeader header_;
  std::int64_t header_bytes_ = 0;
};

}  // namespace isograd::checkpoint
