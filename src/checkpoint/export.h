#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/files.h"

namespace isograd::checkpoint {

struct ExportOptions {
  /// torch's name of the dtype to convert floating-point tensors to, or empty.
  std::string dtype;
  /// If set, the output is a folder. Each of its files has at most so many bytes of tensors, or
  /// else just one tensor.
  std::optional<std::int64_t> max_shard_bytes;
  /// Writes a tied tensor under its first name alone, instead of a copy under each.
  bool tied_once = false;
};

/// Local. Writes the checkpoint's model as safetensors under its own names, atomically and one
/// block at a time. It replaces only the files of an earlier call.
void export_model(const Path& checkpoint, const Path& output, const ExportOptions& options = {});

}  // namespace isograd::checkpoint
