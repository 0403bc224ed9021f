#pragma once

#include <cstdint>

#include "checkpoint/files.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/training_state.h"
#include "checkpoint/weight_files.h"

namespace isograd::checkpoint {

/// Collective, as `save` is. Writes `tensors` of the model, and the files of `description`, to a
/// folder of transformers' kind. The tensors pass through a temporary checkpoint, which knows every
/// layout, and then the ranks share the writing of the shards.
void save_pretrained(const Path& path, TrainingState training, const ExportedTensors& tensors,
                     const ModelDescription& description, std::int64_t max_shard_bytes);

}  // namespace isograd::checkpoint
