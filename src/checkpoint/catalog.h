#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "comm/shard_spec.h"

namespace isograd::checkpoint {

/// No tensor, file or checkpoint is larger, so sums of a few sizes cannot overflow.
inline constexpr std::int64_t kMostBytes = std::int64_t{1} << 60;

struct Dtype {
  at::ScalarType type;
  std::string_view name;
  /// Its name in safetensors, or empty if it has none.
  std::string_view tag;
};

/// Null for a type that checkpoints cannot hold.
const Dtype* dtype_of(at::ScalarType type);
/// By torch's name, and by safetensors'. Null for an unknown one.
const Dtype* dtype_named(std::string_view name);
const Dtype* dtype_tagged(std::string_view tag);

/// A tensor of a checkpoint. `spec` says which rank's part file has which range of its elements.
struct StoredTensor {
  const Dtype* dtype = nullptr;
  std::vector<std::int64_t> shape;
  ShardSpec spec;
  /// If this is positive no part has the tensor. It consists of so many others: see slices.h.
  int slices = 0;
  std::int64_t sliced_dim = 0;

  [[nodiscard]] std::int64_t item_bytes() const {
    return static_cast<std::int64_t>(c10::elementSize(dtype->type));
  }
  [[nodiscard]] std::int64_t bytes() const { return spec.count * item_bytes(); }
  /// "[2, 3] float32".
  [[nodiscard]] std::string describe() const;
  bool operator==(const StoredTensor&) const = default;
};

/// By key, which is also the tensor's name in the parts.
using Catalog = std::map<std::string, StoredTensor>;

/// The spec in which `rank` owns all `count` elements.
ShardSpec whole_on(int rank, std::int64_t count);

/// A tensor with no place in the parts yet. Throws `Malformed` unless `shape` is an array of
/// lengths that a tensor can have.
StoredTensor tensor_with_shape(const std::string& key, const Dtype& dtype, const Json& shape);

/// Leaves out the tensors that consist of slices.
Json print_catalog(const Catalog& catalog);
/// Throws `Malformed` unless `parts` parts with `bytes` bytes in all could hold the tensors.
Catalog parse_catalog(const Json& json, int parts, std::int64_t bytes);

}  // namespace isograd::checkpoint
