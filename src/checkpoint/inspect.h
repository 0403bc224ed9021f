#pragma once

#include <string>

#include "checkpoint/files.h"

namespace isograd::checkpoint {

struct InspectOptions {
  bool json = false;
  /// Reads the tensors too, to check their checksums.
  bool verify = false;
};

struct Inspection {
  /// Ends with a line break.
  std::string report;
  bool is_damaged = false;
};

/// Local. Describes the checkpoint at `path` from its manifest. Throws if that cannot be read.
Inspection inspect(const Path& path, const InspectOptions& options);

}  // namespace isograd::checkpoint
