#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>

#include "checkpoint/background_save.h"
#include "checkpoint/files.h"
#include "checkpoint/step_folders.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

/// As `isograd::save`.
void save(const Path& path, TrainingState training, const c10::IValue& extra,
          const c10::IValue& rank_state);

/// As `isograd::save_async`. With `steps`, `path` is one of its folders, and older ones are
/// removed.
std::shared_ptr<BackgroundSave> save_async(const Path& path, TrainingState training,
                                           const c10::IValue& extra, const c10::IValue& rank_state,
                                           std::optional<StepFolders> steps = std::nullopt);

}  // namespace isograd::checkpoint
