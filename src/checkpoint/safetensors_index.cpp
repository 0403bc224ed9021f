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

}  // namespace isograd::checkpoint
