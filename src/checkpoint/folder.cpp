#include "checkpoint/folder.h"

#include <fcntl.h>
#include <isograd/error.h>
#include <unistd.h>

#include <vector>

#include "base/descriptor.h"
#include "base/text.h"
#include "checkpoint/manifest.h"
#include "checkpoint/paths.h"

namespace isograd::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPartsPrefix = "parts-";
constexpr std::string_view kPartPrefix = "rank-";
constexpr std::string_view kPartSuffix = ".safetensors";
constexpr const char* kManagedMark = ".isograd-managed";

Path parts_folder(const Path& folder, const std::string& id) {
  return folder / text(kPartsPrefix, id);
}

bool is_parts_folder(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with(kPartsPrefix) && is_id(name.substr(kPartsPrefix.size()));
}

bool is_part_file(const Path& path) {
  const std::string stem = path.stem();
  return path.extension() == kPartSuffix && stem.starts_with(kPartPrefix) &&
         stem.find_first_not_of("0123456789", kPartPrefix.size()) == std::string::npos;
}

/// Removes only what a save puts there, and follows no link.
void remove_parts(const Path& parts) {
  std::error_code ignored;
  if (fs::is_symlink(parts, ignored)) {
    return;
  }
  for (const Path& file : contents_of(parts)) {
    if (is_part_file(file) || file == manifest_file(parts)) {
      ::unlink(file.c_str());
    }
  }
  ::rmdir(parts.c_str());
}

/// The folder is listed while `lock` is known to be held, so a later save's parts are not listed.
void remove_parts_except(const Path& folder, const std::string& id, const FolderLock& lock) {
  const std::vector<Path> contents = contents_of(folder);
  if (!lock.is_held_at(folder)) {
    return;
  }
  for (const Path& entry : contents) {
    if (is_parts_folder(entry) && entry != parts_folder(folder, id)) {
      remove_parts(entry);
    }
  }
}

/// Removes all that a save puts in `folder` but the manifest, and then the folder if it is empty.
void remove_remains(const Path& folder, const FolderLock& lock) {
  remove_parts_except(folder, "", lock);
  ::unlink((folder / FolderLock::kFileName).c_str());
  ::unlink((folder / kManagedMark).c_str());
  ::rmdir(folder.c_str());
}

}  // namespace

Path checked_path(const Path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos) {
    throw UsageError("The path of a checkpoint must not be empty or contain a null character.");
  }
  const Path local = local_path(path);
  return local.has_filename() ? local : local.parent_path();
}

Path manifest_file(const Path& folder) {
  return folder / "manifest.json";
}

Path part_file(const Path& folder, const std::string& id, int rank) {
  return parts_folder(folder, id) / text(kPartPrefix, five_digits(rank), kPartSuffix);
}

Path hidden_folder(const Path& path) {
  return parent_of(path) / ("." + path.filename().string() + ".isograd-partial");
}

void check_replaceable(const Path& path) {
  const auto refuse = [&](const std::string& reason) {
    throw UsageError(text("Will not save to ", path, ": ", reason,
                          ". Choose another path, or remove what is there."));
  };
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    refuse("it is not a folder");
  }
  const std::vector<Path> contents = contents_of(path);
  if (is_taken(manifest_file(path))) {
    // A run that has skipped a damaged checkpoint comes to its step again.
    if (is_managed(path) ? Manifest::is_of_later_release(manifest_file(path))
                         : !Manifest::is_familiar(manifest_file(path))) {
      refuse("its manifest.json is not that of a checkpoint which this release reads");
    }
    return;
  }
  // Other files may lie beside a checkpoint, but without one the path is probably wrong.
  for (const Path& entry : contents) {
    // Every freshly formatted volume has a lost+found.
    if (!is_parts_folder(entry) && entry.filename() != FolderLock::kFileName &&
        entry.filename() != kManagedMark && entry.filename() != "lost+found") {
      refuse(text("it holds ", entry.filename(), " and no checkpoint"));
    }
  }
}

bool is_managed(const Path& folder) {
  return !fs::is_symlink(folder) && is_taken(folder / kManagedMark);
}

void remove_checkpoint(const Path& folder, const Deadline& deadline) {
  if (const std::optional<FolderLock> lock = FolderLock::to_write(folder, deadline)) {
    remove_file(manifest_file(folder));
    sync_folder(folder);
    remove_remains(folder, *lock);
  }
}

PendingSave::PendingSave(Path path, const Deadline& deadline)
    : path_(std::move(path)), id_(random_token()) {
  lock_folder(deadline);
  try {
    remove_leftovers();
    make_folders(parts_folder(folder_, id_));
  } catch (...) {
    discard();
    throw;
  }
}

PendingSave::~PendingSave() {
  if (!published_) {
    discard();
  }
}

void PendingSave::lock_folder(const Deadline& deadline) {
  while (!lock_) {
    if (is_taken(path_)) {
      check_replaceable(path_);
      folder_ = path_;
    } else {
      folder_ = hidden_folder(path_);
      make_folders(folder_);
    }
    lock_ = FolderLock::to_write(folder_, deadline);
    if (lock_ && folder_ != path_ && is_taken(path_)) {
      // Another process has finished the first save meanwhile.
      discard();
      lock_.reset();
    }
  }
}

void PendingSave::check_lock() const {
  if (!lock_->is_held_at(folder_)) {
    throw Error(text("Another process has taken over the save to ", path_, "."));
  }
}

void PendingSave::remove_leftovers() const {
  const Path manifest = manifest_file(folder_);
  std::string current;
  if (folder_ == path_ && is_taken(manifest)) {
    try {
      current = Manifest::parse(read_json_file(manifest), manifest).id;
    } catch (const Error&) {
      // Any of the parts may be this manifest's, so they stay until there is a better checkpoint.
      return;
    }
    // Its save may have been killed before it flushed the rename.
    sync_folder(folder_);
  }
  if (folder_ != path_) {
    remove_file(folder_ / kManagedMark);
  }
  remove_parts_except(folder_, current, *lock_);
}

void PendingSave::mark_as_managed() const {
  if (folder_ != path_) {
    write_new_file(folder_ / kManagedMark, "");
  }
}

void PendingSave::discard() const {
  remove_parts(parts_folder(folder_, id_));
  if (folder_ != path_ && lock_->is_held_at(folder_)) {
    ::unlink(manifest_file(folder_).c_str());
    remove_remains(folder_, *lock_);
  }
}

Path PendingSave::find(const Path& path, const std::string& id) {
  // A client of NFS remembers that a name was missing, until it sees that its folder has changed.
  // Opening the folder makes it ask the server.
  const auto refresh = [](const Path& folder) {
    const Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  };
  for (const Path& folder : {hidden_folder(path), path}) {
    refresh(parent_of(folder));
    refresh(folder);
    if (is_taken(parts_folder(folder, id))) {
      return folder;
    }
  }
  throw UsageError(text("This rank does not see the folder that the first rank made for ", path,
                        ". All ranks must give the same path, on a file system that they share."));
}

void PendingSave::publish(std::string_view manifest) {
  const Path parts = parts_folder(folder_, id_);
  write_new_file(manifest_file(parts), manifest);
  sync_folder(parts);

  check_lock();
  move_over(manifest_file(parts), manifest_file(folder_));
  published_ = folder_ == path_;
  sync_folder(folder_);
  if (!published_) {
    check_lock();
    move_over(folder_, path_);
    published_ = true;
    sync_folder(parent_of(path_));
  }
  remove_parts_except(path_, id_, *lock_);
}

}  // namespace isograd::checkpoint
