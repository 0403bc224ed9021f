#pragma once

#include <c10/util/FunctionRef.h>
#include <isograd/checkpoint.h>

#include <memory>
#include <optional>

#include "checkpoint/load.h"
#include "checkpoint/save.h"
#include "gradients/model.h"

namespace isograd::checkpoint {

/// Has a model's optimizer and ranks, and so makes the calls of this folder on the model's behalf.
/// Each function gets that call's arguments, with no `keeper`.
class StateKeeper {
 public:
  virtual ~StateKeeper() = default;

  virtual void save(const Path& path, TrainingState training, const c10::IValue& extra,
                    const c10::IValue& rank_state) = 0;
  virtual std::shared_ptr<BackgroundSave> save_async(const Path& path, TrainingState training,
                                                     const c10::IValue& extra,
                                                     const c10::IValue& rank_state,
                                                     std::optional<StepFolders> steps) = 0;
  virtual Loaded load(const Path& path, TrainingState training, ResizeCheck check_resize) = 0;
  /// Calls `write` with the ranks added to `training`, but no optimizer.
  virtual void save_weights(TrainingState training,
                            c10::function_ref<void(TrainingState)> write) = 0;
};

}  // namespace isograd::checkpoint

namespace isograd {

struct ModelHandle::State {
  std::shared_ptr<const Model> model;
  std::shared_ptr<const StageDescription> pipeline;
  std::shared_ptr<checkpoint::StateKeeper> keeper;
};

}  // namespace isograd
