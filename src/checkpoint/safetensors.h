#pragma once

// A safetensors file is the length of its header in 8 bytes, the header as JSON, and the tensors'
// bytes without gaps.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/files.h"

namespace isograd::checkpoint {

struct SafetensorsHeader {
  struct TensorInfo {
    std::string tag;
    std::vector<std::int64_t> shape;
    std::int64_t bytes = 0;
    /// From the end of the header.
    std::int64_t offset = 0;
  };

  std::map<std::string, TensorInfo> tensors;
  std::map<std::string, std::string> metadata;

  /// Sets the offsets, so that every tensor is aligned.
  void lay_out();
  /// All that precedes the tensors' bytes.
  [[nodiscard]] std::string print() const;

  /// Whether `file`, which may be damaged, starts as a safetensors file.
  static bool is_familiar(const File& file);
  /// All that precedes the tensors' bytes in `file`.
  static std::string read(const File& file);
  /// Takes the result of `read`, and checks that the slots fill the rest of `file` exactly.
  static SafetensorsHeader parse(const File& file, std::string_view bytes);
};

}  // namespace isograd::checkpoint
