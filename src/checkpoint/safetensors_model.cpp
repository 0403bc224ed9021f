#include "checkpoint/safetensors_model.h"

#include <algorithm>
#include <unordered_map>

#include "checkpoint/elements.h"
#include "compat/tensor.h"

namespace isograd::checkpoint {
namespace {

constexpr std::int64_t kSampledElements = 64;

/// Whether the files have the same bits under `original` as under the name of `copy`, in the range
/// that this rank loads.
bool is_copy(const SafetensorsReader& files, const std::string& original, const ModelEntry& copy) {
  const StoredTensor& first = files.tensors().at(original);
  const StoredTensor& second = files.tensors().at(copy.name);
  if (first.dtype != second.dtype || first.shape != second.shape) {
    return false;
  }
  const std::optional<FlatShards> shards = copy.weight_shards();
  const bool is_sharded = shards && shards->spec.count == first.spec.count;
  bool is_equal = true;
  files.read(original, is_sharded ? shards->own() : ShardSpec::Range{0, first.spec.count},
             [&](std::int64_t index, const at::Tensor& elements) {
               files.read(copy.name, {index, elements.numel()},
                          [&](std::int64_t, const at::Tensor& others) {
                            is_equal = is_equal && bytes_of(elements) == bytes_of(others);
                          });
             });
  return is_equal;
}

}  // namespace

Manifest manifest_for(const SafetensorsReader& files, const std::vector<ModelEntry>& entries) {
  Manifest manifest{.tensors = files.tensors(), .model = EncodedFields()};
  EncodedFields& model = *manifest.model;
  for (const auto& [name, stored] : files.tensors()) {
    model[name] = {{"tensor", name}};
  }

  // For each of the model's tensors, the first of its names that the files have.
  std::unordered_map<TensorId, std::string> originals;
  for (const ModelEntry& entry : entries) {
    if (entry.role != ModelEntry::Role::Value && model.contains(entry.name)) {
      originals.emplace(id_of(entry.value.toTensor()), entry.name);
    }
  }
  for (const ModelEntry& entry : entries) {
    if (entry.role == ModelEntry::Role::Value) {
      continue;
    }
    const auto original = originals.find(id_of(entry.value.toTensor()));
    if (original != originals.end() && original->second != entry.name &&
        (!model.contains(entry.name) || is_copy(files, original->second, entry))) {
      model[entry.name] = model.at(original->second);
    }
  }
  return manifest;
}

std::string fingerprint_of(const SafetensorsReader& files) {
  std::string sample;
  for (const auto& [name, stored] : files.tensors()) {
    sample += name + stored.describe();
    files.read(name, {0, std::min(stored.spec.count, kSampledElements)},
               [&](std::int64_t, const at::Tensor& elements) { sample += bytes_of(elements); });
  }
  return checksum_of(sample);
}

}  // namespace isograd::checkpoint
