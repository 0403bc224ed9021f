#pragma once

#include <ATen/core/ivalue.h>

#include "checkpoint/files.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

/// As `isograd::save`.
void save(const Path& path, TrainingState training, const c10::IValue& extra,
          const c10::IValue& rank_state);

}  // namespace isograd::checkpoint
