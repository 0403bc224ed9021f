#include "checkpoint/export.h"

#include <isograd/error.h>
#include <unistd.h>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/folder.h"
#include "checkpoint/paths.h"
#include "checkpoint/ranks.h"
#include "checkpoint/reader.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/values.h"

namespace isograd::checkpoint {
namespace {

const std::map<std::string, std::string> kMetadata{{"format", "pt"},
                                                   {"producer", "isograd export"}};

bool is_export(const Path& path) {
  try {
    const File file = File::open(path);
    return SafetensorsHeader::parse(file, SafetensorsHeader::read(file)).metadata == kMetadata;
  } catch (const Error&) {
    return false;
  }
}

/// safetensors has no aliases, so each name of a tied tensor gets a copy.
SafetensorsHeader header_for(const Manifest& manifest) {
  SafetensorsHeader header{.metadata = kMetadata};
  std::int64_t room = kMostBytes;
  for (const auto& [name, encoded] : *manifest.model) {
    const std::string* key = key_in(encoded);
    if (key == nullptr) {
      warn(text("'", name, "' is left out, because safetensors holds only tensors."));
      continue;
    }
    const StoredTensor& stored = manifest.tensors.at(*key);
    if (stored.dtype->tag.empty()) {
      throw UsageError(text("'", name, "' is ", stored.dtype->name, ", which safetensors lacks. ",
                            "Load the checkpoint into the model instead."));
    }
    room -= stored.bytes();
    if (room < 0) {
      throw UsageError("The model is too large for one file.");
    }
    header.tensors[name] = {std::string(stored.dtype->tag), stored.shape, stored.bytes()};
  }
  header.lay_out();
  return header;
}

void write_model(const File& file, const SafetensorsHeader& header, Reader& reader) {
  const std::string printed = header.print();
  file.write(0, printed);
  for (const auto& [name, info] : header.tensors) {
    const std::string& key = *key_in(reader.manifest().model->at(name));
    const std::int64_t start = std::ssize(printed) + info.offset;
    reader.request(key, {0, reader.manifest().tensors.at(key).spec.count},
                   [&file, start](std::int64_t index, const at::Tensor& elements) {
                     file.write(start + index * elements.element_size(), bytes_of(elements));
                   });
  }
  reader.run();
  file.sync();
}

}  // namespace

void export_model(const Path& checkpoint, const Path& output) {
  const Path folder = checked_path(checkpoint);
  const Path file = local_path(output);
  const LockedCheckpoint locked(folder, local_deadline());
  if (!locked.manifest.model) {
    throw UsageError(text(folder, " was saved without a model, so there is nothing to export."));
  }
  if (!file.has_filename() || (is_taken(file) && !is_export(file))) {
    throw UsageError(
        text("Will not write ", file,
             ": it is neither a new file nor an earlier export. Choose another name."));
  }
  const SafetensorsHeader header = header_for(locked.manifest);
  make_folders(parent_of(file));
  const File temporary = File::create(parent_of(file) / text(".isograd-export-", random_token()));
  try {
    Reader reader(folder, locked.manifest);
    write_model(temporary, header, reader);
    move_over(temporary.path(), file);
  } catch (...) {
    ::unlink(temporary.path().c_str());
    throw;
  }
  sync_folder(parent_of(file));
}

}  // namespace isograd::checkpoint
