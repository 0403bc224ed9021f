#include "checkpoint/safetensors_index.h"

#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/json.h"

namespace isograd::checkpoint {
namespace {

/// Looks at the name alone. The file may be a link that leads elsewhere, as all files in Hugging
/// Face's cache are.
bool is_bare_name(const std::string& name) {
  return !name.empty() && name != "." && name != ".." && name.find('/') == std::string::npos &&
         name.find('\0') == std::string::npos;
}

}  // namespace

WeightMap read_index(const Path& file) {
  const std::string source = read_json_file(file);
  return reading(file, [&] {
    const Json json = parse_json(source);
    if (!json.contains("weight_map")) {
      throw UsageError(text(file, " is not an index of safetensors files: it has no weight_map."));
    }
    WeightMap shards;
    for (const auto& [name, shard] : object_in(json.at("weight_map"), "its weight_map")) {
      if (!shard.is_string() || !is_bare_name(shard.get<std::string>())) {
        throw UsageError(text(file, " puts '", name, "' in ", shard,
                              ", which is not the name of a file in the same folder. Put the "
                              "shards beside the index, and list them by name alone."));
      }
      shards[name] = shard.get<std::string>();
    }
    return shards;
  });
}

std::string print_index(const std::vector<std::string>& names,
                        const std::vector<SafetensorsHeader>& headers) {
  WeightMap shards;
  std::int64_t bytes = 0;
  for (std::size_t shard = 0; shard < headers.size(); ++shard) {
    for (const auto& [name, info] : headers[shard].tensors) {
      shards[name] = names[shard];
      bytes += info.bytes;
    }
  }
  return Json{{"metadata", {{"total_size", bytes}}}, {"weight_map", shards}}.dump(2) + "\n";
}

std::vector<std::string> weight_file_names(const std::string& stem, std::size_t count) {
  if (count == 1) {
    return {text(stem, kWeightsSuffix)};
  }
  std::vector<std::string> names;
  names.reserve(count);
  for (std::size_t number = 1; number <= count; ++number) {
    names.push_back(
        text(stem, "-", five_digits(number), "-of-", five_digits(count), kWeightsSuffix));
  }
  return names;
}

}  // namespace isograd::checkpoint
