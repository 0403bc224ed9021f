#pragma once

#include "checkpoint/files.h"
#include "checkpoint/manifest.h"

namespace isograd::checkpoint {

/// Local. Reads every byte of the parts `first`, `first + stride` and so on, and throws an `Error`
/// if one is damaged. Whoever starts at part 0 shows the progress.
void verify_parts(const Path& folder, const Manifest& manifest, int first = 0, int stride = 1);

}  // namespace isograd::checkpoint
