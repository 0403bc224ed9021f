#pragma once

#include <c10/util/ArrayRef.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/catalog.h"
#include "checkpoint/files.h"
#include "checkpoint/json.h"
#include "checkpoint/part.h"

namespace isograd::checkpoint {

/// Encoded values by name.
using EncodedFields = Json::object_t;

struct SavedOptimizer {
  struct SavedParamGroup {
    std::vector<std::string> parameters;
    EncodedFields settings;
  };

  std::string kind;
  std::vector<SavedParamGroup> groups;
  /// By the name of the parameter, for those that have any.
  std::map<std::string, EncodedFields> states;
};

/// All of a checkpoint but the tensors' elements and the ranks' own states. docs/checkpoints.md
/// specifies the format.
struct Manifest {
  /// Names the folder of the parts. Nothing else in a manifest becomes a path.
  std::string id;
  std::vector<PartDigest> parts;
  Catalog tensors;
  std::optional<EncodedFields> model;
  std::optional<SavedOptimizer> optimizer;
  Json extra;

  /// Throws a `UsageError` if `read_json_file` would refuse the result for its size.
  [[nodiscard]] std::string print() const;

  /// Checks all that can be checked without the parts. Errors name `file`.
  static Manifest parse(std::string source, const Path& file);
  /// Whether `file`, which may be damaged, starts as a manifest that this release wrote or reads.
  static bool is_familiar(const Path& file);
  /// Whether it starts as a manifest of a version that this release does not read.
  static bool is_of_later_release(const Path& file);
};

/// What stands in `Manifest::model` for a weight that was left out: its shape alone.
Json encode_frozen(c10::IntArrayRef shape);
bool is_frozen(const Json& encoded);

/// Whether `id` has the form that `random_token` gives.
bool is_id(std::string_view id);

}  // namespace isograd::checkpoint
