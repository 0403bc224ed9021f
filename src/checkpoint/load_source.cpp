#include "checkpoint/load_source.h"

#include <isograd/error.h>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/safetensors_index.h"
#include "checkpoint/safetensors_model.h"

namespace isograd::checkpoint {
namespace {

/// Rank 0's message to the others starts with one of these.
constexpr char kFoundCheckpoint = 'c';
constexpr char kFoundSafetensors = 's';

}  // namespace

LoadSource::LoadSource(const CheckpointRanks& ranks, const Path& path) {
  ranks.on_all([&] { path_ = checked_path(path); });
  const std::string message = ranks.share([&] {
    if (!is_taken(path_) || is_taken(manifest_file(path_))) {
      return kFoundCheckpoint + locked_.emplace(path_, ranks.deadline()).source;
    }
    if (!SafetensorsReader::finds_file(path_)) {
      throw UsageError(text("There is no checkpoint at ", path_, ": it has no manifest.json, ",
                            kWeightsName, " or ", kWeightsName, kIndexSuffix,
                            ". Give the path that was given to save, or a safetensors file."));
    }
    return kFoundSafetensors + fingerprint_of(files_.emplace(path_));
  });
  is_checkpoint_ = message.front() == kFoundCheckpoint;
  description_ = message.substr(1);
}

void LoadSource::open(TrainingState& training) {
  if (is_checkpoint_) {
    open_checkpoint(training);
  } else {
    open_safetensors(training);
  }
}

void LoadSource::open_checkpoint(TrainingState& training) {
  manifest_ = Manifest::parse(description_, manifest_file(path_));
  training.leave_out([&](const ModelEntry& entry) {
    return manifest_.model && manifest_.model->contains(entry.name) &&
           is_frozen(manifest_.model->at(entry.name));
  });
  training.check();
  reader_.emplace(path_, manifest_);
}

void LoadSource::open_safetensors(const TrainingState& training) {
  training.check();
  if (training.optimizer) {
    throw UsageError(text(path_, " has only a model's weights. Leave the optimizer out."));
  }
  // Rank 0 has opened the files already.
  if (!files_ && fingerprint_of(files_.emplace(path_)) != description_) {
    throw UsageError(text(path_, " has other weights than the first rank sees. All ranks must ",
                          "load the same files, or copies of them."));
  }
  manifest_ = manifest_for(*files_, training.model.value_or(std::vector<ModelEntry>()));
  reader_.emplace(*files_, manifest_);
}

void LoadSource::throw_misfit(const std::string& reason) const {
  const char* remedy = is_checkpoint_
                           ? "Give load what was given to save."
                           : "Give load a model with the files' names and shapes. To convert the "
                             "names of a Hugging Face model, use huggingface.from_pretrained.";
  throw UsageError(
      text(is_checkpoint_ ? manifest_file(path_) : path_, " does not fit: ", reason, ". ", remedy));
}

}  // namespace isograd::checkpoint
