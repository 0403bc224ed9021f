#include "checkpoint/rank_state.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/folder.h"
#include "checkpoint/lockstep.h"
#include "checkpoint/reader.h"
#include "checkpoint/values.h"

namespace isograd::checkpoint {
namespace {

constexpr const char* kIndex = "rank_state.json";

at::Tensor read_whole(const Part& part, int rank, const std::string& key, const Stored& stored) {
  if (stored.spec != whole_on(rank, stored.spec.count)) {
    throw Malformed(text(key, " is said to lie in another part"));
  }
  at::Tensor tensor = at::empty(stored.shape, stored.dtype->type);
  part.read(
      key, stored, {0, stored.spec.count},
      [&](std::int64_t index, const at::Tensor& elements) { copy_in(tensor, index, elements); });
  return tensor;
}

c10::IValue read_state(const Part& part, int rank, const Seal& seal) {
  const std::int64_t bytes = part.bytes_under(kIndex);
  if (bytes > kLargestJson) {
    throw Malformed(text(kIndex, " has ", bytes, " bytes, but may have ", kLargestJson));
  }
  const at::Tensor source =
      read_whole(part, rank, kIndex, {dtype_of(at::kByte), {bytes}, whole_on(rank, bytes)});
  const Json index = parse_json(bytes_of(source));
  const Catalog catalog = parse_catalog(index.at("tensors"), rank + 1, seal.bytes);
  check_encoded(index.at("value"), catalog);
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [key, stored] : catalog) {
    tensors[key] = read_whole(part, rank, key, stored);
  }
  return decode(index.at("value"), [&](const std::string& key) { return tensors.at(key); });
}

}  // namespace

Pieces pieces_of_rank_state(const c10::IValue& state, int rank) {
  Pieces pieces;
  Catalog catalog;
  const Json value =
      encode(state, "rank_state", [&](const std::string& key, const at::Tensor& tensor) {
        add_piece(pieces, key, whole_piece(tensor, rank, key));
        catalog[key] = pieces.at(key).stored;
      });
  const std::string index = Json{{"tensors", print_catalog(catalog)}, {"value", value}}.dump();
  if (std::ssize(index) > kLargestJson) {
    throw UsageError(text("rank_state takes ", index.size(), " bytes as JSON, but may take ",
                          kLargestJson, ". Put the bulk of it in tensors."));
  }
  add_piece(pieces, kIndex, whole_piece(tensor_of(index), rank, kIndex));
  return pieces;
}

std::vector<c10::IValue> read_rank_states(const Path& path) {
  const Path folder = checked_path(path);
  const Published published(folder, local_deadline());
  const Manifest& manifest = published.manifest;
  std::vector<c10::IValue> states;
  for (int rank = 0; rank < std::ssize(manifest.parts); ++rank) {
    const Seal& seal = manifest.parts[rank];
    const Part part(part_file(folder, manifest.id, rank), rank, seal);
    states.push_back(reading(part.path(), [&] { return read_state(part, rank, seal); }));
  }
  return states;
}

}  // namespace isograd::checkpoint
