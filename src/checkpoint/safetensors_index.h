#pragma once

// In a folder of transformers' kind, a model's weights are in one file, or in shards with an index:
//
//   model.safetensors
//
//   model.safetensors.index.json
//   model-00001-of-00002.safetensors
//   model-00002-of-00002.safetensors
//
// If a folder has both, the single file counts.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/files.h"
#include "checkpoint/safetensors.h"

namespace isograd::checkpoint {

inline constexpr std::string_view kWeightsSuffix = ".safetensors";
inline constexpr std::string_view kWeightsName = "model.safetensors";
/// Follows the name of the single file that the shards stand for.
inline constexpr std::string_view kIndexSuffix = ".index.json";

/// For each tensor, the name of its shard.
using WeightMap = std::map<std::string, std::string>;

/// Every shard in the result is a bare file name, and so lies in the index's folder.
WeightMap read_index(const Path& file);
/// The index of the files `names`, which have `headers`.
std::string print_index(const std::vector<std::string>& names,
                        const std::vector<SafetensorsHeader>& headers);

/// The names of `count` files that hold one model. `stem` is "model" in the example above.
std::vector<std::string> weight_file_names(const std::string& stem, std::size_t count);

}  // namespace isograd::checkpoint
