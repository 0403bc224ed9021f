#include "checkpoint/rank_state.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/background_save.h"
#include "checkpoint/elements.h"
#include "checkpoint/folder.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"
#include "checkpoint/values.h"

namespace isograd::checkpoint {
namespace {

constexpr const char* kIndex = "rank_state.json";

at::Tensor read_whole(const PartReader& part, int rank, const std::string& key,
                      const StoredTensor& stored) {
  if (stored.spec != whole_on(rank, stored.spec.count)) {
    throw Malformed(text(key, " is said to lie in another part"));
  }
  at::Tensor tensor = at::empty(stored.shape, stored.dtype->type);
  part.read(
      key, stored, {0, stored.spec.count},
      [&](std::int64_t index, const at::Tensor& elements) { copy_in(tensor, index, elements); });
  return tensor;
}

/// The state, and its place in the list of all.
std::pair<std::int64_t, c10::IValue> read_state(const PartReader& part, int rank,
                                                const PartDigest& digest) {
  const std::int64_t bytes = part.bytes_under(kIndex);
  if (bytes > kLargestJson) {
    throw Malformed(text(kIndex, " has ", bytes, " bytes, but may have ", kLargestJson));
  }
  const at::Tensor source =
      read_whole(part, rank, kIndex, {dtype_of(at::kByte), {bytes}, whole_on(rank, bytes)});
  const Json index = parse_json(bytes_of(source));
  const Catalog catalog = parse_catalog(index.at("tensors"), rank + 1, digest.bytes);
  check_encoded(index.at("value"), catalog);
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [key, stored] : catalog) {
    tensors[key] = read_whole(part, rank, key, stored);
  }
  return {integer_in(index.value("rank", Json(rank)), "its rank", 0, INT32_MAX),
          decode(index.at("value"), [&](const std::string& key) { return tensors.at(key); })};
}

}  // namespace

WriteItems items_of_rank_state(const c10::IValue& state, int rank, int place) {
  WriteItems items;
  Catalog catalog;
  const Json value =
      encode(state, "rank_state", [&](const std::string& key, const at::Tensor& tensor) {
        add_item(items, key, whole_item(tensor, rank, key));
        catalog[key] = items.at(key).stored;
      });
  Json members{{"tensors", print_catalog(catalog)}, {"value", value}};
  if (place != rank) {
    members["rank"] = place;
  }
  const std::string index = members.dump();
  if (std::ssize(index) > kLargestJson) {
    throw UsageError(text("rank_state takes ", index.size(), " bytes as JSON, but may take ",
                          kLargestJson, ". Put the bulk of it in tensors."));
  }
  add_item(items, kIndex, whole_item(tensor_of(index), rank, kIndex));
  return items;
}

c10::IValue read_rank_state(const PartReader& part, int rank, const PartDigest& digest) {
  return reading(part.path(), [&] { return read_state(part, rank, digest); }).second;
}

std::vector<c10::IValue> read_rank_states(const Path& path) {
  BackgroundSave::await_latest();
  const Path folder = checked_path(path);
  const LockedCheckpoint locked(folder, local_deadline());
  const Manifest& manifest = locked.manifest;
  std::multimap<std::int64_t, c10::IValue> states;
  for (int rank = 0; rank < std::ssize(manifest.parts); ++rank) {
    const PartDigest& digest = manifest.parts[rank];
    const PartReader part(part_file(folder, manifest.id, rank), rank, digest);
    states.insert(reading(part.path(), [&] { return read_state(part, rank, digest); }));
  }
  return c10::fmap(states, [](const auto& entry) { return entry.second; });
}

}  // namespace isograd::checkpoint
