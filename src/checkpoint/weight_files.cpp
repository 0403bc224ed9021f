#include "checkpoint/weight_files.h"

#include <isograd/error.h>

#include <cmath>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/reader.h"
#include "checkpoint/values.h"

namespace isograd::checkpoint {
namespace {

const std::map<std::string, std::string> kMetadata{{"format", "pt"},
                                                   {"producer", "isograd export"}};

const Dtype& target_dtype(const std::string& name) {
  if (name != "float16" && name != "bfloat16" && name != "float32" && name != "float64") {
    throw UsageError(text("Weights cannot be converted to ", name,
                          ". Choose float16, bfloat16, float32 or float64."));
  }
  return *dtype_named(name);
}

/// The key of the tensor that the model has under `name`. Null if that is extra state of another
/// type.
const std::string* key_to_export(const Manifest& manifest, const std::string& name) {
  const auto found = manifest.model->find(name);
  if (found == manifest.model->end()) {
    throw UsageError(text("No rank has the model's '", name, "', so it cannot be written."));
  }
  if (is_frozen(found->second)) {
    throw UsageError(text("The checkpoint lacks '", name, "', because it was saved with ",
                          "exclude_frozen. Load it into the model that has the frozen weights, "
                          "and save that model whole. For a PEFT adapter, give that model to "
                          "huggingface.save_pretrained."));
  }
  return key_in(found->second);
}

at::Tensor converted(const at::Tensor& elements, const Dtype& dtype, const std::string& name) {
  if (elements.scalar_type() == dtype.type) {
    return elements;
  }
  at::Tensor result = elements.to(dtype.type);
  // The sum is a quick test: it is finite only if all elements are.
  if (!std::isfinite(result.sum(at::kFloat).item<float>()) &&
      !result.isinf().equal(elements.to(at::kDouble).isinf())) {
    warn(text("'", name, "' has values that are too large for ", dtype.name,
              ", and are written as infinite. Choose a dtype with a wider range."));
  }
  return result;
}

}  // namespace

WeightFiles::WeightFiles(const Manifest& manifest, const ExportedTensors& tensors,
                         std::int64_t max_bytes)
    : manifest_(manifest), headers_(1) {
  std::int64_t total = 0;
  std::int64_t filled = 0;
  for (const auto& [name, exported] : tensors) {
    const Dtype* target = exported.dtype.empty() ? nullptr : &target_dtype(exported.dtype);
    const std::string* key = key_to_export(manifest, exported.source);
    if (key == nullptr) {
      warn(text("'", name, "' is left out, because safetensors holds only tensors."));
      continue;
    }
    StoredTensor written = manifest.tensors.at(*key);
    if (target != nullptr && at::isFloatingType(written.dtype->type)) {
      written.dtype = target;
    }
    if (written.dtype->tag.empty()) {
      throw UsageError(text("'", name, "' is ", written.dtype->name, ", which safetensors lacks. ",
                            "Load the checkpoint into the model instead."));
    }
    if (written.spec.count > (kMostBytes - total) / written.item_bytes()) {
      throw UsageError("The model is too large to export.");
    }
    if (!headers_.back().tensors.empty() && filled + written.bytes() > max_bytes) {
      headers_.emplace_back();
      filled = 0;
    }
    total += written.bytes();
    filled += written.bytes();
    headers_.back().tensors[name] = {std::string(written.dtype->tag), written.shape,
                                     written.bytes()};
    keys_[name] = *key;
  }
  for (SafetensorsHeader& header : headers_) {
    header.metadata = kMetadata;
    header.lay_out();
  }
}

void WeightFiles::write(std::size_t index, const Path& checkpoint, const Path& output,
                        ProgressLine& progress) const {
  const SafetensorsHeader& header = headers_.at(index);
  const std::string printed = header.print();
  const File file = File::create(output);
  file.write(0, printed);
  Reader reader(checkpoint, manifest_);
  for (const auto& tensor : header.tensors) {
    const std::string& key = keys_.at(tensor.first);
    const Dtype* dtype = dtype_tagged(tensor.second.tag);
    const std::int64_t start = std::ssize(printed) + tensor.second.offset;
    reader.request(key, {0, manifest_.tensors.at(key).spec.count},
                   [&, dtype, start](std::int64_t first, const at::Tensor& elements) {
                     const at::Tensor block = converted(elements, *dtype, tensor.first);
                     file.write(start + first * block.element_size(), bytes_of(block));
                     progress.advance(std::ssize(bytes_of(block)));
                   });
  }
  reader.run();
  file.sync();
}

std::int64_t WeightFiles::bytes(std::size_t first, std::size_t stride) const {
  std::int64_t total = 0;
  for (std::size_t index = first; index < headers_.size(); index += stride) {
    for (const auto& [name, tensor] : headers_[index].tensors) {
      total += tensor.bytes;
    }
  }
  return total;
}

bool WeightFiles::has_written(const Path& file) {
  try {
    const File opened = File::open(file);
    return SafetensorsHeader::parse(opened, SafetensorsHeader::read(opened)).metadata == kMetadata;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace isograd::checkpoint
