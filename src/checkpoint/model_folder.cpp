#include "checkpoint/model_folder.h"

#include <c10/util/ScopeExit.h>
#include <isograd/error.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors_index.h"

namespace isograd::checkpoint {
namespace {

constexpr std::string_view kStagingSuffix = ".isograd-staging";

bool is_number(std::string_view digits) {
  return !digits.empty() && digits.find_first_not_of("0123456789") == std::string_view::npos;
}

/// "STEM-00001-of-00002.safetensors", or the interim name of such a shard, which has a random token
/// after the stem. A variant such as "STEM.fp16-00001-of-00002.safetensors" is another model's.
bool is_shard_name(std::string_view name, const std::string& stem) {
  if (!name.starts_with(stem + "-") || !name.ends_with(kWeightsSuffix)) {
    return false;
  }
  name.remove_prefix(stem.size() + 1);
  name.remove_suffix(kWeightsSuffix.size());
  if (const std::size_t dash = name.find('-');
      dash != std::string_view::npos && is_id(name.substr(0, dash))) {
    name.remove_prefix(dash + 1);
  }
  constexpr std::string_view kOf = "-of-";
  const std::size_t at = name.find(kOf);
  return at != std::string_view::npos && is_number(name.substr(0, at)) &&
         is_number(name.substr(at + kOf.size()));
}

std::string index_name_of(const std::string& stem) {
  return text(stem, kWeightsSuffix, kIndexSuffix);
}

bool has_contents(const Path& path, const std::string& contents) {
  std::error_code ignored;
  return std::filesystem::file_size(path, ignored) == contents.size() &&
         File::open(path).read(0, std::ssize(contents)) == contents;
}

}  // namespace

std::set<Path> weight_files_in(const Path& folder, const std::string& stem) {
  std::set<std::string> names{text(stem, kWeightsSuffix)};
  try {
    // Other programs give their shards other names.
    for (const auto& [tensor, shard] : read_index(folder / index_name_of(stem))) {
      names.insert(shard);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only a whole index names any file.
  }
  std::set<Path> files;
  for (const Path& path : contents_of(folder)) {
    const std::string name = path.filename();
    if ((names.contains(name) && name.ends_with(kWeightsSuffix)) || is_shard_name(name, stem)) {
      files.insert(path);
    }
  }
  return files;
}

Staging::Staging(const Path& folder, Place place)
    : root_(place == Place::Inside
                ? folder / kStagingSuffix
                : parent_of(folder) / text(".", folder.filename().string(), kStagingSuffix)) {}

PendingModel::PendingModel(Path folder, ModelDescription description, const Deadline& deadline)
    : folder_(std::move(folder)),
      description_(std::move(description)),
      index_name_(index_name_of(description_.stem)) {
  std::error_code ignored;
  if (is_taken(folder_) && !std::filesystem::is_directory(folder_, ignored)) {
    throw UsageError(
        text("Will not write a model to ", folder_, ": it is not a folder. Choose another path."));
  }
  if (is_taken(manifest_file(folder_))) {
    throw UsageError(text("Will not write a model to ", folder_,
                          ": load would read its manifest.json as a checkpoint, in place of the "
                          "model. Choose another path."));
  }
  // An existing folder may be a volume of its own, so the staging folder goes inside it. One beside
  // it belongs to a writer that began before the folder existed: wait for it, or clean up after it.
  if (!is_taken(folder_) || is_taken(staging().root())) {
    lock(deadline);
  }
  if (is_taken(folder_)) {
    discard();
    place_ = Staging::Place::Inside;
    lock(deadline);
  }
  try {
    std::filesystem::remove_all(staging().work(), ignored);
    make_folders(staging().files());
  } catch (...) {
    discard();
    throw;
  }
}

PendingModel::~PendingModel() {
  discard();
}

void PendingModel::lock(const Deadline& deadline) {
  // The last writer removes the staging folder, also from under those who wait for its lock.
  while (!lock_) {
    make_folders(staging().root());
    lock_ = FolderLock::to_write(staging().root(), deadline);
  }
}

void PendingModel::discard() {
  // If the lock has been revoked, the staging folder is another writer's.
  if (!lock_ || !lock_->is_held_at(staging().root())) {
    lock_.reset();
    return;
  }
  std::error_code ignored;
  std::filesystem::remove_all(staging().work(), ignored);
  ::unlink((staging().root() / FolderLock::kFileName).c_str());
  // NFS keeps a removed file in its folder for as long as it is open.
  lock_.reset();
  ::rmdir(staging().root().c_str());
}

void PendingModel::publish(const std::vector<SafetensorsHeader>& headers) const {
  if (!lock_->is_held_at(staging().root())) {
    throw Error(text("Another process has taken over the save to ", folder_, "."));
  }
  const Path staged = staging().files();
  for (const auto& [name, contents] : description_.files) {
    write_new_file(staged / name, contents);
  }
  if (headers.size() > 1) {
    write_new_file(staged / index_name_,
                   print_index(weight_file_names(description_.stem, headers.size()), headers));
  }
  if (is_taken(folder_)) {
    replace_in_folder(headers);
    return;
  }
  sync_folder(staged);
  move_over(staged, folder_);
  sync_folder(parent_of(folder_));
}

bool PendingModel::changes_small_files() const {
  return !std::ranges::all_of(description_.files, [&](const auto& file) {
    return has_contents(folder_ / file.first, file.second);
  });
}

void PendingModel::replace_in_folder(const std::vector<SafetensorsHeader>& headers) const {
  const Path staged = staging().files();
  const std::string single = weight_file_names(description_.stem, 1).front();
  const std::vector<std::string> names = weight_file_names(description_.stem, headers.size());
  const bool is_sharded = names.size() > 1;
  const bool changes_config = changes_small_files();
  std::set<Path> stale = weight_files_in(folder_, description_.stem);

  // While the old index is in force, its shards must stay. New shards that would overwrite any of
  // them get interim names, and an index of those.
  std::vector<std::string> interim = names;
  Path index = staged / index_name_;
  if (is_sharded &&
      std::ranges::any_of(names, [&](const auto& name) { return is_taken(folder_ / name); })) {
    interim = weight_file_names(text(description_.stem, "-", random_token()), names.size());
    index = staging().work() / index_name_;
    write_new_file(index, print_index(interim, headers));
  }
  for (std::size_t shard = 0; is_sharded && shard < names.size(); ++shard) {
    move_over(staged / names[shard], folder_ / interim[shard]);
  }
  // The old config is set aside, and comes back if the old weights stay.
  const Path config = folder_ / description_.config;
  const Path old_config = staging().work() / "old-config";
  if (changes_config && is_taken(config)) {
    move_over(config, old_config);
  }
  auto restore_config = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::rename(old_config, config, ignored);
  });
  sync_folder(folder_);

  if (is_sharded) {
    move_over(index, folder_ / index_name_);
    restore_config.release();
    sync_folder(folder_);
    remove_file(folder_ / single);
  } else {
    move_over(staged / single, folder_ / single);
    restore_config.release();
    sync_folder(folder_);
    remove_file(folder_ / index_name_);
  }
  if (changes_config) {
    for (const auto& [name, contents] : description_.files) {
      if (name != description_.config) {
        move_over(staged / name, folder_ / name);
      }
    }
    sync_folder(folder_);
    move_over(staged / description_.config, config);
  }
  sync_folder(folder_);

  stale.erase(folder_ / single);
  std::ranges::for_each(stale, remove_file);
  if (interim != names) {
    restore_names(interim);
  }
  sync_folder(folder_);
}

void PendingModel::restore_names(const std::vector<std::string>& interim) const {
  const std::vector<std::string> names = weight_file_names(description_.stem, interim.size());
  // Each shard has both names until the index is replaced. On a file system without hard links the
  // interim names stay, which readers accept too.
  std::size_t linked = 0;
  while (linked < names.size() &&
         ::link((folder_ / interim[linked]).c_str(), (folder_ / names[linked]).c_str()) == 0) {
    ++linked;
  }
  const bool is_restored = linked == names.size();
  if (is_restored) {
    sync_folder(folder_);
    move_over(staging().files() / index_name_, folder_ / index_name_);
    sync_folder(folder_);
  }
  for (std::size_t shard = 0; shard < linked; ++shard) {
    remove_file(folder_ / (is_restored ? interim : names)[shard]);
  }
}

}  // namespace isograd::checkpoint
