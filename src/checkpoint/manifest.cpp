#include "checkpoint/manifest.h"

#include <isograd/error.h>

#include <algorithm>
#include <limits>

#include "base/text.h"
#include "checkpoint/slices.h"
#include "checkpoint/values.h"

namespace isograd::checkpoint {
namespace {

/// Version 2 adds frozen weights, and version 3 sliced tensors. A checkpoint is written in the
/// lowest version that can hold it, which older releases may read.
constexpr int kVersion = 3;
constexpr std::string_view kFormat = "isograd-checkpoint";
constexpr const char* kFrozenTag = "frozen";

/// Every manifest of `version` starts with this, and goes on with its checksum's digits.
std::string manifest_prefix(int version) {
  return text(R"({"format":")", kFormat, R"(","version":)", version, R"(,"checksum":")");
}

/// Returns the checksum's digits and replaces them with zeros, as they were when it was computed.
std::string take_checksum(std::string& source, std::size_t start) {
  std::string digits = source.substr(start, kChecksumDigits);
  source.replace(start, kChecksumDigits, kChecksumDigits, '0');
  return digits;
}

Json print_optimizer(const SavedOptimizer& optimizer) {
  Json groups = Json::array();
  for (const SavedOptimizer::SavedParamGroup& group : optimizer.groups) {
    groups.push_back({{"parameters", group.parameters}, {"settings", group.settings}});
  }
  return {{"kind", optimizer.kind}, {"groups", groups}, {"states", optimizer.states}};
}

EncodedFields parse_fields(const Json& json, std::string_view what, const Catalog& tensors) {
  const EncodedFields& fields = object_in(json, what);
  for (const auto& [name, value] : fields) {
    check_encoded(value, tensors);
  }
  return fields;
}

EncodedFields parse_model(const Json& json, const Catalog& tensors) {
  const EncodedFields& fields = object_in(json, "the model");
  for (const auto& [name, value] : fields) {
    if (is_frozen(value)) {
      tensor_with_shape(name, *dtype_of(at::kByte), value.at(kFrozenTag));
    } else {
      check_encoded(value, tensors);
    }
  }
  return fields;
}

SavedOptimizer parse_optimizer(const Json& json, const Catalog& tensors) {
  SavedOptimizer optimizer{.kind = json.at("kind").get<std::string>()};
  for (const Json& group : array_in(json.at("groups"), "the list of groups")) {
    optimizer.groups.push_back({group.at("parameters").get<std::vector<std::string>>(),
                                parse_fields(group.at("settings"), "a group's settings", tensors)});
  }
  for (const auto& [name, state] : object_in(json.at("states"), "the optimizer's state")) {
    optimizer.states[name] = parse_fields(state, "the state of " + name, tensors);
  }
  return optimizer;
}

int checked_version(const Json& json, const Path& file) {
  if (!json.contains("format") || json.at("format") != kFormat) {
    throw UsageError(text(file, " is not the manifest of an isograd checkpoint."));
  }
  const std::int64_t version =
      integer_in(json.at("version"), "its version", 1, std::numeric_limits<int>::max());
  if (version > kVersion) {
    throw UsageError(text(file, " has version ", version, " of the format, but this release reads ",
                          "versions up to ", kVersion, ". Update isograd."));
  }
  return static_cast<int>(version);
}

Manifest parse_contents(const Json& json) {
  Manifest manifest{.id = json.at("id").get<std::string>()};
  if (!is_id(manifest.id)) {
    throw Malformed("its id is not 32 hexadecimal digits");
  }
  std::int64_t bytes = 0;
  for (const Json& part : array_in(json.at("parts"), "the list of parts")) {
    manifest.parts.push_back({integer_in(part.at("bytes"), "a part's size", 0, kMostBytes - bytes),
                              part.at("checksum").get<std::string>()});
    bytes += manifest.parts.back().bytes;
  }
  if (manifest.parts.empty()) {
    throw Malformed("it lists no parts");
  }
  manifest.tensors =
      parse_catalog(json.at("tensors"), static_cast<int>(manifest.parts.size()), bytes);
  add_sliced(manifest.tensors, json.value("sliced", Json::object()));
  if (json.contains("model")) {
    manifest.model = parse_model(json.at("model"), manifest.tensors);
  }
  if (json.contains("optimizer")) {
    manifest.optimizer = parse_optimizer(json.at("optimizer"), manifest.tensors);
  }
  manifest.extra = json.at("extra");
  check_encoded(manifest.extra, manifest.tensors);
  return manifest;
}

}  // namespace

std::string Manifest::print() const {
  Json json = {
      {"id", id}, {"parts", Json::array()}, {"tensors", print_catalog(tensors)}, {"extra", extra}};
  for (const PartDigest& part : parts) {
    json["parts"].push_back({{"bytes", part.bytes}, {"checksum", part.checksum}});
  }
  if (model) {
    json["model"] = *model;
  }
  if (optimizer) {
    json["optimizer"] = print_optimizer(*optimizer);
  }
  const bool has_frozen =
      model && std::ranges::any_of(*model, [](const auto& each) { return is_frozen(each.second); });
  int version = has_frozen ? 2 : 1;
  if (Json sliced = print_sliced(tensors); !sliced.empty()) {
    json["sliced"] = std::move(sliced);
    version = 3;
  }
  const std::string prefix = manifest_prefix(version);
  std::string source =
      text(prefix, std::string(kChecksumDigits, '0'), "\",", json.dump().substr(1));
  if (std::ssize(source) > kLargestJson) {
    throw UsageError(text("The manifest would have ", source.size(), " bytes, but may have ",
                          kLargestJson, ". Put the bulk of extra in tensors."));
  }
  return source.replace(prefix.size(), kChecksumDigits, checksum_of(source));
}

Manifest Manifest::parse(std::string source, const Path& file) {
  return reading(file, [&] {
    const Json json = parse_json(source);
    const std::string prefix = manifest_prefix(checked_version(json, file));
    if (!source.starts_with(prefix)) {
      throw Malformed("it has been edited or reformatted");
    }
    if (const std::string checksum = take_checksum(source, prefix.size());
        checksum != checksum_of(source)) {
      throw Malformed("its checksum is wrong");
    }
    return parse_contents(json);
  });
}

bool Manifest::is_familiar(const Path& file) {
  const File opened = File::open(file);
  for (int version = 1; version <= kVersion; ++version) {
    const std::string prefix = manifest_prefix(version);
    if (opened.read(0, std::min<std::int64_t>(opened.size(), std::ssize(prefix))) == prefix) {
      return true;
    }
  }
  return false;
}

bool Manifest::is_of_later_release(const Path& file) {
  const File opened = File::open(file);
  const std::string prefix = manifest_prefix(1);
  const std::string before_version = prefix.substr(0, prefix.find('1'));
  const std::int64_t size = std::ssize(before_version);
  return opened.size() > std::ssize(prefix) && opened.read(0, size) == before_version &&
         !is_familiar(file);
}

Json encode_frozen(c10::IntArrayRef shape) {
  return {{kFrozenTag, shape.vec()}};
}

bool is_frozen(const Json& encoded) {
  return encoded.contains(kFrozenTag) && encoded.size() == 1;
}

bool is_id(std::string_view id) {
  return id.size() == 32 && id.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace isograd::checkpoint
