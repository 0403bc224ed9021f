#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/files.h"

namespace isograd {
class Communicator;
}

namespace isograd::checkpoint {

/// The folder of a `CheckpointManager`, in which `step-00000100` is the checkpoint of step 100.
class StepFolders {
 public:
  /// Local, and touches no file. Throws a `UsageError` for a bad argument.
  StepFolders(const Path& folder, std::int64_t keep);

  /// Throws a `UsageError` for a negative step.
  [[nodiscard]] Path path_of(std::int64_t step) const;
  /// The whole checkpoint with the highest step. It reads every byte of that one. Collective over
  /// `comm`, whose ranks share the reading, or local if that is null.
  [[nodiscard]] std::optional<Path> latest(const std::shared_ptr<Communicator>& comm) const;

  // These are for the rank that publishes. What they cannot remove draws a warning.

  /// As `FolderLock::revoke`, for each checkpoint.
  void revoke_locks() const;
  /// Removes what interrupted first saves have left.
  void remove_unfinished() const;
  /// Removes the checkpoints before `saved` that are not to be kept. `saved` must be durable.
  void remove_older_than(const Path& saved) const;

 private:
  /// The steps that have a folder, even a hidden one, from the highest down.
  [[nodiscard]] std::vector<std::int64_t> steps() const;

  Path folder_;
  std::int64_t keep_;
};

}  // namespace isograd::checkpoint
