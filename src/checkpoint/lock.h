#pragma once

#include <optional>

#include "base/deadline.h"
#include "base/descriptor.h"
#include "checkpoint/files.h"

namespace isograd::checkpoint {

/// Keeps a save away from the other saves and loads of its folder. It ends with its process, and
/// does nothing on a file system that has no locks. Waiting past the deadline is an `Error`.
class FolderLock {
 public:
  static constexpr const char* kFileName = ".isograd-lock";

  /// Shared. Writes nothing, and so does nothing in a folder that lacks the file.
  static FolderLock to_read(const Path& folder, const Deadline& deadline);
  /// Exclusive. Empty if the folder has been moved or removed meanwhile.
  static std::optional<FolderLock> to_write(const Path& folder, const Deadline& deadline);

  /// Frees `folder` if a save holds it. That save finds out through `is_held_at`.
  static void revoke(const Path& folder);
  /// Whether this is still the lock of `folder`, which may have been renamed since.
  [[nodiscard]] bool is_held_at(const Path& folder) const;

  FolderLock(FolderLock&&) noexcept = default;
  FolderLock& operator=(FolderLock&&) noexcept = default;
  ~FolderLock();

 private:
  explicit FolderLock(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
};

}  // namespace isograd::checkpoint
