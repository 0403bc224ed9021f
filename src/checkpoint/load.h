#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>

#include "checkpoint/files.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

struct Loaded {
  c10::IValue extra;
  /// For the model's entries whose role is `Value`.
  Fields values;
  /// The buffers that were saved with another shape. The caller must put them into the model.
  Fields resized;
  /// Whether it was saved with `exclude_frozen`, and has left some weights as they were.
  bool lacks_frozen_weights = false;
};

/// Says whether the model would take `resized`, and changes nothing. Returns the name of a buffer
/// that cannot take its saved shape, if there is one.
using ResizeCheck = c10::function_ref<std::optional<std::string>(const Fields& resized)>;

/// As `isograd::load`.
Loaded load(const Path& path, TrainingState training, ResizeCheck check_resize);

}  // namespace isograd::checkpoint
