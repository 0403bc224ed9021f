#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/files.h"
#include "checkpoint/part.h"

namespace isograd::checkpoint {

/// Reads ranges of the tensors in safetensors files that any program has written. Local and
/// thread-safe. It keeps no file open between calls.
class SafetensorsReader {
 public:
  /// `path` is a safetensors file, an index, or a folder with either under transformers' name.
  /// Checks all headers. Throws an `Error` for a damaged file, and a `UsageError` for another kind.
  explicit SafetensorsReader(const Path& path);

  /// Whether `path` is a file, or a folder in which the constructor would find one.
  static bool finds_file(const Path& path);

  /// By name. Each lies whole in one file.
  [[nodiscard]] const Catalog& tensors() const { return tensors_; }

  /// Passes the elements in `range` to `sink`, a block at a time. Throws a `UsageError` if the
  /// tensor lacks them, or if its file has changed since the constructor ran.
  void read(const std::string& name, ShardSpec::Range range, const ElementSink& sink) const;
  /// Fills `out` with as many elements as it has, from `begin` on. It may have any dtype and
  /// device.
  void read(const std::string& name, std::int64_t begin, const at::Tensor& out) const;

 private:
  struct Shard {
    Path path;
    FileStamp stamp;
  };

  /// Checks the file's header, and adds its tensors.
  void add_shard(const Path& path);
  void add_shards_of(const Path& index);

  std::vector<Shard> shards_;
  /// A tensor's `spec.first` is its place in `shards_`.
  Catalog tensors_;
  /// By name: where the tensor starts in its file.
  std::map<std::string, std::int64_t> offsets_;
};

}  // namespace isograd::checkpoint
