#pragma once

// Turns the model in a checkpoint into ordinary safetensors files.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/files.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"

namespace isograd::checkpoint {

struct ExportedTensor {
  /// Its name in the checkpoint's model.
  std::string source;
  /// The dtype to convert it to if it is of a floating-point one, or empty.
  std::string dtype;
};
/// By the name to write.
using ExportedTensors = std::map<std::string, ExportedTensor>;

/// The plan of the files: which tensors each one has, and where.
class WeightFiles {
 public:
  /// `manifest` must outlive this. A file has at most `max_bytes` of tensors, or else just one
  /// tensor. Throws a `UsageError` for a tensor that cannot be written.
  WeightFiles(const Manifest& manifest, const ExportedTensors& tensors, std::int64_t max_bytes);

  /// One for each file. There is at least one.
  [[nodiscard]] const std::vector<SafetensorsHeader>& headers() const { return headers_; }
  /// Local. Writes the file at `index` from the folder `checkpoint`, durably and a block at a time.
  void write(std::size_t index, const Path& checkpoint, const Path& output,
             ProgressLine& progress) const;
  /// The size of the tensors in the files `first`, `first + stride` and so on.
  [[nodiscard]] std::int64_t bytes(std::size_t first = 0, std::size_t stride = 1) const;

  /// Whether this class has written `file`.
  static bool has_written(const Path& file);

 private:
  const Manifest& manifest_;
  std::vector<SafetensorsHeader> headers_;
  /// By the name to write: the tensor's key in the checkpoint.
  std::map<std::string, std::string> keys_;
};

}  // namespace isograd::checkpoint
