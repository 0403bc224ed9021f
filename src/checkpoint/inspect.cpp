#include "checkpoint/inspect.h"

#include <isograd/error.h>

#include <algorithm>
#include <iomanip>
#include <set>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/integrity.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"
#include "checkpoint/values.h"

namespace isograd::checkpoint {
namespace {

/// A longer value is cut short in the text. The JSON has all of it.
constexpr std::size_t kLongestShownValue = 200;

Json describe_tensor(const StoredTensor& stored) {
  return {{"dtype", stored.dtype->name}, {"shape", stored.shape}, {"bytes", stored.bytes()}};
}

// NOLINTBEGIN(misc-no-recursion)
/// An encoded value as ordinary JSON, with a description in the place of each tensor.
Json describe_value(const Json& encoded, const Catalog& tensors) {
  if (const std::string* key = key_in(encoded)) {
    return {{"tensor", describe_tensor(tensors.at(*key))}};
  }
  if (encoded.is_array()) {
    Json items = Json::array();
    for (const Json& item : encoded) {
      items.push_back(describe_value(item, tensors));
    }
    return items;
  }
  if (encoded.contains("dict")) {
    Json items = Json::object();
    for (const Json& pair : encoded.at("dict")) {
      const Json& key = pair.at(0);
      items[key.is_string() ? key.get<std::string>() : key.dump()] =
          describe_value(pair.at(1), tensors);
    }
    return items;
  }
  // What is left of the objects is a tuple, or the name of a float that is not finite.
  return encoded.is_object() ? describe_value(encoded.front(), tensors) : encoded;
}
// NOLINTEND(misc-no-recursion)

Json describe_fields(const EncodedFields& fields, const Catalog& tensors) {
  Json described = Json::object();
  for (const auto& [name, encoded] : fields) {
    described[name] = is_frozen(encoded) ? encoded : describe_value(encoded, tensors);
  }
  return described;
}

/// The size of the tensors under `keys`, each counted once.
std::int64_t bytes_under(const std::set<std::string>& keys, const Catalog& tensors) {
  std::int64_t bytes = 0;
  for (const std::string& key : keys) {
    bytes += tensors.at(key).bytes();
  }
  return bytes;
}

void add_keys(const EncodedFields& fields, std::set<std::string>& keys) {
  for (const auto& [name, encoded] : fields) {
    if (const std::string* key = key_in(encoded)) {
      keys.insert(*key);
    }
  }
}

Json describe_model(const EncodedFields& model, const Catalog& tensors) {
  std::set<std::string> keys;
  add_keys(model, keys);
  return {{"bytes", bytes_under(keys, tensors)}, {"entries", describe_fields(model, tensors)}};
}

Json describe_optimizer(const SavedOptimizer& optimizer, const Catalog& tensors) {
  Json described{{"kind", optimizer.kind}, {"groups", Json::array()}, {"states", Json::object()}};
  for (const auto& [parameters, settings] : optimizer.groups) {
    described["groups"].push_back(
        {{"parameters", parameters}, {"settings", describe_fields(settings, tensors)}});
  }
  std::set<std::string> keys;
  for (const auto& [name, state] : optimizer.states) {
    described["states"][name] = describe_fields(state, tensors);
    add_keys(state, keys);
  }
  described["bytes"] = bytes_under(keys, tensors);
  return described;
}

/// Null if no damage is found.
Json find_damage(const Path& folder, const Manifest& manifest, const InspectOptions& options) {
  try {
    check_part_sizes(folder, manifest);
    if (options.verify) {
      verify_parts(folder, manifest);
    }
    return nullptr;
  } catch (const Error& error) {
    return error.what();
  }
}

Json describe_checkpoint(const Path& folder, const InspectOptions& options) {
  const FolderLock lock = FolderLock::to_read(folder, local_deadline());
  const Manifest manifest = Manifest::parse(read_manifest(folder), manifest_file(folder));
  const Catalog& tensors = manifest.tensors;
  std::int64_t bytes = 0;
  for (const PartDigest& part : manifest.parts) {
    bytes += part.bytes;
  }
  return {
      {"ranks", manifest.parts.size()},
      {"bytes", bytes},
      {"model", manifest.model ? describe_model(*manifest.model, tensors) : Json()},
      {"optimizer", manifest.optimizer ? describe_optimizer(*manifest.optimizer, tensors) : Json()},
      {"extra", describe_value(manifest.extra, tensors)},
      {"damage", find_damage(folder, manifest, options)},
      {"checksums_read", options.verify}};
}

/// JSON in ASCII, which cannot act on a terminal.
std::string as_ascii(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

/// `name` as it is, or escaped if it has a control character of ASCII or of Latin-1.
std::string printable(const std::string& name) {
  for (unsigned char previous = 0; const unsigned char byte : name) {
    if (byte < 0x20 || byte == 0x7f || (previous == 0xc2 && byte < 0xa0)) {
      return as_ascii(name);
    }
    previous = byte;
  }
  return name;
}

std::string print_value(const Json& value) {
  // A user's dict may have the key "tensor" too.
  const Json tensor = value.size() == 1 && value.contains("tensor") ? value.front() : Json();
  if (tensor.is_object() && tensor.value("bytes", Json()).is_number() &&
      tensor.value("dtype", Json()).is_string()) {
    return text(as_ascii(tensor.value("shape", Json())), " ", printable(tensor.at("dtype")), ", ",
                byte_size(tensor.at("bytes")));
  }
  const std::string whole = as_ascii(value);
  return whole.size() > kLongestShownValue ? whole.substr(0, kLongestShownValue) + "..." : whole;
}

/// One line for each member of the object.
std::string print_members(const Json& object, const std::string& indent) {
  std::size_t width = 0;
  for (const auto& [name, value] : object.items()) {
    width = std::max(width, std::min(printable(name).size(), kLongestShownValue));
  }
  std::string lines;
  for (const auto& [name, value] : object.items()) {
    lines += text(indent, std::left, std::setw(static_cast<int>(width)), printable(name), "  ",
                  print_value(value), "\n");
  }
  return lines;
}

std::string print_optimizer_summary(const Json& optimizer) {
  std::string lines = text("Optimizer: ", printable(optimizer.at("kind")), ", ",
                           byte_size(optimizer.at("bytes")), "\n");
  for (std::size_t index = 0; const Json& group : optimizer.at("groups")) {
    lines += text("  group ", index++, ", parameters: ", group.at("parameters").size(), "\n",
                  print_members(group.at("settings"), "    "));
  }
  std::map<std::string, int> counts;
  for (const Json& state : optimizer.at("states")) {
    for (const auto& [field, value] : state.items()) {
      ++counts[field];
    }
  }
  for (const auto& [field, count] : counts) {
    lines += text("  state ", printable(field), ", parameters: ", count, "\n");
  }
  return lines;
}

std::string print_as_text(const Json& described) {
  const int ranks = described.at("ranks");
  std::string lines = text(byte_size(described.at("bytes")), ", saved by ", ranks,
                           ranks == 1 ? " rank\n" : " ranks\n");
  if (const Json& model = described.at("model"); !model.is_null()) {
    lines += text("Model: ", byte_size(model.at("bytes")), "\n",
                  print_members(model.at("entries"), "  "));
  }
  if (const Json& optimizer = described.at("optimizer"); !optimizer.is_null()) {
    lines += print_optimizer_summary(optimizer);
  }
  if (const Json& extra = described.at("extra"); !extra.is_null()) {
    lines += extra.is_object() ? "Extra:\n" + print_members(extra, "  ")
                               : text("Extra: ", print_value(extra), "\n");
  }
  if (const Json& damage = described.at("damage"); !damage.is_null()) {
    return text(lines, "Not whole: ", printable(damage), "\n");
  }
  return lines + (described.at("checksums_read")
                      ? "Whole: all checksums are right.\n"
                      : "All files have their sizes. --verify checks their contents too.\n");
}

}  // namespace

Inspection inspect(const Path& path, const InspectOptions& options) {
  const Json described = describe_checkpoint(checked_path(path), options);
  return {options.json ? as_ascii(described, 1) + "\n" : print_as_text(described),
          !described.at("damage").is_null()};
}

}  // namespace isograd::checkpoint
