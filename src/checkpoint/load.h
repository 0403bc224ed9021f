#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/files.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

struct Loaded {
  c10::IValue extra;
  /// For the model's entries whose role is `Value`.
  Fields values;
  /// The buffers that were saved with another shape. The caller must put them into the model.
  Fields resized;
  /// The weights that it was saved without, under `exclude_frozen`, and has left as they were.
  std::vector<at::Tensor> left_out;
  /// Whether it has an optimizer's state, loaded or not.
  bool has_optimizer = false;
};

/// Says whether the model would take `resized`, and changes nothing. Returns the name of a buffer
/// that cannot take its saved shape, if there is one.
using ResizeCheck = c10::function_ref<std::optional<std::string>(const Fields& resized)>;

/// As `isograd::load`.
Loaded load(const Path& path, TrainingState training, ResizeCheck check_resize);

}  // namespace isograd::checkpoint
