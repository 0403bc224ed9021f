#include "checkpoint/safetensors_reader.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>
#include <optional>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/folder.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/safetensors_index.h"

namespace isograd::checkpoint {
namespace {

constexpr std::int64_t kReadBytes = std::int64_t{1} << 20;

/// The single file or the index that `path` stands for.
std::optional<Path> first_file_of(const Path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) {
    return std::filesystem::exists(path, ignored) ? std::optional(path) : std::nullopt;
  }
  for (const Path& file : {path / kWeightsName, path / text(kWeightsName, kIndexSuffix)}) {
    if (is_taken(file)) {
      return file;
    }
  }
  return std::nullopt;
}

StoredTensor tensor_from(const std::string& name, const SafetensorsHeader::TensorInfo& info,
                         const Path& file) {
  const Dtype* dtype = dtype_tagged(info.tag);
  if (dtype == nullptr) {
    throw UsageError(text(file, " has '", name, "' with the dtype ", Json(info.tag),
                          ", which isograd does not read. Use weights that are not quantized."));
  }
  StoredTensor stored = reading(file, [&] { return tensor_with_shape(name, *dtype, info.shape); });
  if (stored.bytes() != info.bytes) {
    throw_damaged(file, text(name, " is ", stored.describe(), ", but has ", info.bytes, " bytes"));
  }
  return stored;
}

[[noreturn]] void throw_changed(const Path& file) {
  throw UsageError(text(file, " has been changed or removed since it was opened. Load it again, ",
                        "and leave it alone until its weights have been read."));
}

}  // namespace

SafetensorsReader::SafetensorsReader(const Path& path) {
  // Files are opened again for each read, when the working directory may be another.
  const std::optional<Path> file = first_file_of(std::filesystem::absolute(checked_path(path)));
  if (!file) {
    throw UsageError(text("There are no weights at ", path, ". Give a safetensors file, or a ",
                          "folder with ", kWeightsName, " or ", kWeightsName, kIndexSuffix, "."));
  }
  if (file->native().ends_with(kIndexSuffix)) {
    add_shards_of(*file);
  } else {
    add_shard(*file);
  }
}

bool SafetensorsReader::finds_file(const Path& path) {
  return first_file_of(path).has_value();
}

void SafetensorsReader::add_shard(const Path& path) {
  const File file = File::open(path);
  const int number = static_cast<int>(shards_.size());
  shards_.push_back({path, file.stamp()});
  if (!SafetensorsHeader::is_familiar(file)) {
    throw UsageError(text(path, " is not a safetensors file. If torch.save wrote it, use ",
                          "torch.load. If it was downloaded, check that it is complete."));
  }
  const std::string bytes = SafetensorsHeader::read(file);
  const SafetensorsHeader header = SafetensorsHeader::parse(file, bytes);
  for (const auto& [name, info] : header.tensors) {
    StoredTensor stored = tensor_from(name, info, path);
    stored.spec = whole_on(number, stored.spec.count);
    if (const auto [other, is_new] = tensors_.emplace(name, std::move(stored)); !is_new) {
      throw_damaged(path, text(name, " is in ", shards_[other->second.spec.first].path, " too"));
    }
    offsets_[name] = std::ssize(bytes) + info.offset;
  }
}

void SafetensorsReader::add_shards_of(const Path& index) {
  // As in transformers, a shard's tensors count even if the index leaves some out.
  std::map<std::string, int> numbers;
  for (const auto& [name, shard] : read_index(index)) {
    const auto [number, is_new] = numbers.emplace(shard, static_cast<int>(shards_.size()));
    if (is_new) {
      add_shard(parent_of(index) / shard);
    }
    const auto found = tensors_.find(name);
    if (found == tensors_.end() || found->second.spec.first != number->second) {
      throw_damaged(index, text("it puts ", name, " in ", shard, ", which lacks it"));
    }
  }
}

void SafetensorsReader::read(const std::string& name, ShardSpec::Range range,
                             const ElementSink& sink) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw UsageError(text("The safetensors files have no tensor named '", name, "'."));
  }
  const StoredTensor& stored = found->second;
  if (range.begin < 0 || range.size > stored.spec.count - range.begin) {
    throw UsageError(text("'", name, "' is ", stored.describe(), ", and so lacks ", range.size,
                          " elements from ", range.begin, " on."));
  }
  const Shard& shard = shards_[stored.spec.first];
  if (!is_taken(shard.path)) {
    throw_changed(shard.path);
  }
  const File file = File::open(shard.path);
  const auto check_unchanged = [&] {
    if (file.stamp() != shard.stamp) {
      throw_changed(shard.path);
    }
  };
  check_unchanged();

  const std::int64_t length = kReadBytes / stored.item_bytes();
  const at::Tensor buffer = at::empty({std::min(length, range.size)}, stored.dtype->type);
  const std::int64_t end = range.begin + range.size;
  for (std::int64_t next = range.begin; next < end; next += length) {
    const at::Tensor block = buffer.narrow(0, 0, std::min(length, end - next));
    file.read(offsets_.at(name) + next * stored.item_bytes(),
              {static_cast<char*>(block.data_ptr()), block.nbytes()});
    check_unchanged();
    sink(next, block);
  }
}

void SafetensorsReader::read(const std::string& name, std::int64_t begin,
                             const at::Tensor& out) const {
  check_storable(out, text("The tensor for '", name, "'"));
  read(name, {begin, out.numel()}, [&](std::int64_t index, const at::Tensor& elements) {
    copy_in(out, index - begin, elements);
  });
}

}  // namespace isograd::checkpoint
