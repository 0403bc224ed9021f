#pragma once

#include "checkpoint/files.h"

namespace isograd::checkpoint {

/// Local. Writes the checkpoint's model to one safetensors file under its own names, atomically and
/// one block at a time. `output` may exist only as the result of an earlier call.
void export_model(const Path& checkpoint, const Path& output);

}  // namespace isograd::checkpoint
