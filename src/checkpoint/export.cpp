#include "checkpoint/export.h"

#include <isograd/error.h>
#include <unistd.h>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/folder.h"
#include "checkpoint/lockstep.h"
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
    return Header::parse(file, Header::read(file)).metadata == kMetadata;
  } catch (const Error&) {
    return false;
  }
}

/// safetensors has no aliases, so each name of a tied tensor gets a copy.
Header header_for(const Manifest& manifest) {
  Header header{.metadata = kMetadata};
  std::int64_t room = kMostBytes;
  for (const auto& [name, encoded] : *manifest.model) {
    const std::string* key = key_in(encoded);
    if (key == nullptr) {
      warn(text("'", name, "' is left out, because safetensors holds only tensors."));
      continue;
    }
    const Stored& stored = manifest.tensors.at(*key);
    if (stored.dtype->tag.empty()) {
      throw UsageError(text("'", name, "' is ", stored.dtype->name, ", which safetensors lacks. ",
                            "Load the checkpoint into the model instead."));
    }
    room -= stored.bytes();
    if (room < 0) {
      throw UsageError("The model is too large for one file.");
    }
    header.slots[name] = {std::string(stored.dtype->tag), stored.shape, stored.bytes()};
  }
  header.lay_out();
  return header;
}

void write_model(const File& file, const Header& header, Reader& reader) {
  const std::string printed = header.print();
  file.write(0, printed);
  for (const auto& [name, slot] : header.slots) {
    const std::string& key = *key_in(reader.manifest().model->at(name));
    const std::int64_t start = std::ssize(printed) + slot.offset;
    reader.request(key, {0, reader.manifest().tensors.at(key).spec.count},
                   [&file, start](std::int64_t index, const at::Tensor& elements) {
                     file.write(start + index * elements.element_size(), bytes_of(elements));
                   });
  }
  reader.run();
  file.sync();
}

}  // namespace

void export_model(const Path& checkpoint, const Path& file) {
  const Path folder = checked_path(checkpoint);
  const Published published(folder, local_deadline());
  if (!published.manifest.model) {
    throw UsageError(text(folder, " was saved without a model, so there is nothing to export."));
  }
  if (!file.has_filename() || (is_taken(file) && !is_export(file))) {
    throw UsageError(
        text("Will not write ", file,
             ": it is neither a new file nor an earlier export. Choose another name."));
  }
  const Header header = header_for(published.manifest);
  make_folders(parent_of(file));
  const File draft = File::create(parent_of(file) / text(".isograd-export-", random_token()));
  try {
    Reader reader(folder, published.manifest);
    write_model(draft, header, reader);
    move_over(draft.path(), file);
  } catch (...) {
    ::unlink(draft.path().c_str());
    throw;
  }
  sync_folder(parent_of(file));
}

}  // namespace isograd::checkpoint
