#pragma once

#include "checkpoint/files.h"

namespace isograd::checkpoint {

/// The file or folder that a user means by `path`: a leading `~` or `~user` is expanded as a shell
/// would. Throws a `UsageError` for a URL.
Path local_path(const Path& path);

}  // namespace isograd::checkpoint
