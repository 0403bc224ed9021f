#pragma once

// The files of a checkpoint, and how a new one takes the place of the last.
//
//   manifest.json
//   parts-ID/rank-00000.safetensors
//
// Each save writes its parts under a new ID, and then renames its manifest over the old one. The
// first save to a path does all that in a hidden folder beside it, and then renames the folder. So
// the path is missing or holds a whole checkpoint at every moment.

#include <optional>
#include <string>
#include <string_view>

#include "base/deadline.h"
#include "checkpoint/files.h"
#include "checkpoint/lock.h"

namespace isograd::checkpoint {

/// As `local_path`, without trailing separators. Throws a `UsageError` for an empty path too.
Path checked_path(const Path& path);

Path manifest_file(const Path& folder);
Path part_file(const Path& folder, const std::string& id, int rank);

/// Where the first save to `path` is written.
Path hidden_folder(const Path& path);

/// Throws a `UsageError` unless a save may replace what is at `path`, which must exist.
void check_replaceable(const Path& path);
/// Whether a `CheckpointManager` made `folder`, and so may remove it.
bool is_managed(const Path& folder);
/// Removes what saves have put in `folder`, the manifest first, and then the folder if it is empty.
/// It waits for other processes that use the folder.
void remove_checkpoint(const Path& folder, const Deadline& deadline);

/// A save in progress, as the one rank that publishes it sees it.
class PendingSave {
 public:
  /// Locks `path`, removes what failed saves have left, and makes the folder for the parts. Throws
  /// a `UsageError` if `path` holds something other than a checkpoint.
  PendingSave(Path path, const Deadline& deadline);
  PendingSave(const PendingSave&) = delete;
  PendingSave& operator=(const PendingSave&) = delete;
  /// Removes the parts unless they were published.
  ~PendingSave();

  /// For any rank: the folder in which the pending save `id` of `path` expects its parts. Throws a
  /// `UsageError` if this host does not see it.
  static Path find(const Path& path, const std::string& id);

  [[nodiscard]] const std::string& id() const { return id_; }
  /// Makes `is_managed` true, if this save is the first to its path.
  void mark_as_managed() const;
  /// All parts must already be durable. Returns when the new checkpoint is durable too, and the
  /// previous one has been removed.
  void publish(std::string_view manifest);

 private:
  void lock_folder(const Deadline& deadline);
  /// Throws if the lock has been revoked, so that a save that was frozen harms no later one.
  void check_lock() const;
  void remove_leftovers() const;
  void discard() const;

  const Path path_;
  const std::string id_;
  /// `path_`, or the hidden folder.
  Path folder_;
  std::optional<FolderLock> lock_;
  bool published_ = false;
};

}  // namespace isograd::checkpoint
