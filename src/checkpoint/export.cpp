#include "checkpoint/export.h"

#include <isograd/error.h>
#include <unistd.h>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/paths.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"
#include "checkpoint/safetensors_index.h"
#include "checkpoint/values.h"
#include "checkpoint/weight_files.h"

namespace isograd::checkpoint {
namespace {

ExportedTensors tensors_to_export(const EncodedFields& model, const ExportOptions& options) {
  // By key, the one name to write. `save` makes the key from the first name in the model's order.
  std::map<std::string, std::string> first_names;
  for (const auto& [name, encoded] : model) {
    const std::string* key = key_in(encoded);
    if (key != nullptr && (!first_names.contains(*key) || *key == place_in("model", name))) {
      first_names[*key] = name;
    }
  }
  ExportedTensors tensors;
  for (const auto& [name, encoded] : model) {
    const std::string* key = key_in(encoded);
    if (!options.tied_once || key == nullptr || first_names.at(*key) == name) {
      tensors[name] = {name, options.dtype};
    }
  }
  return tensors;
}

void check_new_or_exported(const Path& file) {
  if (!file.has_filename() || (is_taken(file) && !WeightFiles::has_written(file))) {
    throw UsageError(
        text("Will not write ", file,
             ": it is neither a new file nor an earlier export. Choose another name."));
  }
}

void export_file(const Path& checkpoint, const WeightFiles& weights, const Path& file) {
  check_new_or_exported(file);
  make_folders(parent_of(file));
  const Path temporary = parent_of(file) / text(".isograd-export-", random_token());
  try {
    ProgressLine progress("exporting", weights.bytes());
    weights.write(0, checkpoint, temporary, progress);
    move_over(temporary, file);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
  sync_folder(parent_of(file));
}

void export_folder(const Path& checkpoint, const WeightFiles& weights, const Path& folder) {
  if (folder.extension() == kWeightsSuffix) {
    throw UsageError(text("Shards go into a folder, but ", folder, " is named like a file. ",
                          "Give the folder's name."));
  }
  const ModelDescription description;
  const PendingModel pending(folder, description, local_deadline());
  for (const Path& file : weight_files_in(folder, description.stem)) {
    check_new_or_exported(file);
  }
  const std::vector<std::string> names =
      weight_file_names(description.stem, weights.headers().size());
  ProgressLine progress("exporting", weights.bytes());
  for (std::size_t index = 0; index < names.size(); ++index) {
    weights.write(index, checkpoint, pending.staging().files() / names[index], progress);
  }
  pending.publish(weights.headers());
}

}  // namespace

void export_model(const Path& checkpoint, const Path& output, const ExportOptions& options) {
  const Path folder = checked_path(checkpoint);
  const Path target = options.max_shard_bytes ? checked_path(output) : local_path(output);
  const LockedCheckpoint locked(folder, local_deadline());
  if (!locked.manifest.model) {
    throw UsageError(text(folder, " was saved without a model, so there is nothing to export."));
  }
  const WeightFiles weights(locked.manifest, tensors_to_export(*locked.manifest.model, options),
                            options.max_shard_bytes.value_or(kMostBytes));
  if (options.max_shard_bytes) {
    export_folder(folder, weights, target);
  } else {
    export_file(folder, weights, target);
  }
}

}  // namespace isograd::checkpoint
