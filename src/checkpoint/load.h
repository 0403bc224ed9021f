#pragma once

#include <ATen/core/ivalue.h>

#include "checkpoint/files.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

struct Loaded {
  c10::IValue extra;
  /// For the model's entries whose role is `Value`.
  Fields values;
};

/// As `isograd::load`.
Loaded load(const Path& path, const TrainingState& training);

}  // namespace isograd::checkpoint
