#pragma once

// How a model takes the place of the last one in a folder that may hold the user's files too.
//
// The new files are written to a hidden folder first. If the model's folder does not exist yet,
// they become that folder by one rename. Otherwise they are moved into it, in an order in which a
// reader finds all of the old weights or all of the new ones at every moment: one step, the rename
// of the single file or of the index, or the removal of the old single file, switches them.
//
// No rename can replace a config together with the weights. So a config that changes is removed
// before the switch and comes back after it, and in between the folder does not open.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "checkpoint/files.h"
#include "checkpoint/lock.h"
#include "checkpoint/safetensors.h"

namespace isograd::checkpoint {

/// What a model's folder has beside the weights' contents.
struct ModelDescription {
  /// How the names of the weights' files begin.
  std::string stem = "model";
  /// The contents of small files, by name.
  std::map<std::string, std::string> files;
  /// The one of `files` without which the folder does not open. Empty if there are no files.
  std::string config;
};

/// The files of weights that a model named `stem` has in `folder`, including stale ones.
std::set<Path> weight_files_in(const Path& folder, const std::string& stem);

/// The hidden folder in which a model for `folder` is put together.
class Staging {
 public:
  enum class Place : char { Beside = 'b', Inside = 'i' };

  Staging(const Path& folder, Place place);

  [[nodiscard]] const Path& root() const { return root_; }
  /// Everything but the lock.
  [[nodiscard]] Path work() const { return root_ / "work"; }
  /// Where the new files are written, under their final names.
  [[nodiscard]] Path files() const { return work() / "files"; }

 private:
  Path root_;
};

/// A model that is being written, as the one rank that publishes it sees it.
class PendingModel {
 public:
  /// Waits for other writers of `folder`, removes what failed ones have left, and makes the
  /// staging folder. Throws a `UsageError` if `folder` is something other than a folder.
  PendingModel(Path folder, ModelDescription description, const Deadline& deadline);
  PendingModel(const PendingModel&) = delete;
  PendingModel& operator=(const PendingModel&) = delete;
  /// Removes the staging folder.
  ~PendingModel();

  [[nodiscard]] Staging::Place place() const { return place_; }
  [[nodiscard]] Staging staging() const { return {folder_, place_}; }
  /// The files with `headers` must already be durable in `Staging::files`, under the names of
  /// `weight_file_names`. Returns when the folder is durable, and the old weights are gone.
  void publish(const std::vector<SafetensorsHeader>& headers) const;

 private:
  void lock(const Deadline& deadline);
  void discard();
  [[nodiscard]] bool changes_small_files() const;
  void replace_in_folder(const std::vector<SafetensorsHeader>& headers) const;
  void restore_names(const std::vector<std::string>& interim) const;

  const Path folder_;
  const ModelDescription description_;
  const std::string index_name_;
  Staging::Place place_ = Staging::Place::Beside;
  std::optional<FolderLock> lock_;
};

}  // namespace isograd::checkpoint
