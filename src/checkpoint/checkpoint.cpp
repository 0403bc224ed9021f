#include <isograd/checkpoint.h>
#include <isograd/error.h>

#include <algorithm>

#include "checkpoint/load.h"
#include "checkpoint/rank_state.h"
#include "checkpoint/save.h"
#include "checkpoint/state_keeper.h"
#include "comm/communicator.h"
#include "data_parallel/modules.h"
#include "pipeline/internals.h"
#include "sharding/torch_optimizer.h"

namespace isograd {

struct CheckpointInternals {
  static const Model* model(const ModelHandle& handle) {
    return handle.state_ ? handle.state_->model.get() : nullptr;
  }
  static std::shared_ptr<const StageDescription> pipeline(const ModelHandle& handle) {
    return handle.state_ ? handle.state_->pipeline : nullptr;
  }
  static std::shared_ptr<checkpoint::StateKeeper> keeper(const ModelHandle& handle) {
    return handle.state_ ? handle.state_->keeper : nullptr;
  }
  static SaveHandle handle(std::shared_ptr<checkpoint::BackgroundSave> save) {
    return SaveHandle(std::move(save));
  }
};

namespace {

using checkpoint::ModelEntry;

std::vector<ModelEntry> entries_of(const Model& model) {
  const ModelLists<at::Tensor> tensors = model.tensors();
  const ModelLists<std::string> names = model.names();
  std::vector<ModelEntry> entries;
  entries.reserve(names.parameters.size() + names.buffers.size());
  for (std::size_t index = 0; index < names.parameters.size(); ++index) {
    entries.push_back(
        {names.parameters[index], ModelEntry::Role::Parameter, tensors.parameters[index]});
  }
  for (std::size_t index = 0; index < names.buffers.size(); ++index) {
    entries.push_back({names.buffers[index], ModelEntry::Role::Buffer, tensors.buffers[index]});
  }
  return entries;
}

std::vector<ModelEntry> entries_of(const StageDescription& stage) {
  std::vector<ModelEntry> entries;
  for (const StageTensor& used : stage.tensors) {
    for (const std::string& name : used.is_own ? used.names : std::vector<std::string>()) {
      entries.push_back({name,
                         used.is_buffer ? ModelEntry::Role::Buffer : ModelEntry::Role::Parameter,
                         used.tensor});
    }
  }
  return entries;
}

template <typename Options>
checkpoint::TrainingState training_state_of(const Options& options) {
  checkpoint::TrainingState training;
  if (const Model* model = CheckpointInternals::model(options.model)) {
    training.model = entries_of(*model);
  }
  training.pipeline = CheckpointInternals::pipeline(options.model);
  if (training.pipeline) {
    training.model = entries_of(*training.pipeline);
  }
  training.keeper = CheckpointInternals::keeper(options.model);
  if (options.optimizer != nullptr) {
    training.optimizer = view_of(*options.optimizer);
  }
  if (options.group) {
    training.given_comm = Internals::comm(*options.group);
  }
  return training;
}

checkpoint::TrainingState state_to_save(const SaveOptions& options) {
  checkpoint::TrainingState training = training_state_of(options);
  if (options.exclude_frozen) {
    training.leave_out(&ModelEntry::is_frozen);
  }
  return training;
}

}  // namespace

ModelHandle::ModelHandle(std::shared_ptr<torch::nn::Module> module) {
  if (!module) {
    throw UsageError("A checkpoint got a null module. Leave `model` out to do without one.");
  }
  state_ = std::make_shared<State>(State{model_of(std::move(module))});
}

ModelHandle::ModelHandle(const torch::jit::Module& module)
    : state_(std::make_shared<State>(State{model_of(module)})) {}

ModelHandle::ModelHandle(const Pipeline& pipeline)
    : state_(std::make_shared<State>(State{.pipeline = PipelineInternals::description(pipeline)})) {
}

void save(const std::filesystem::path& path, const SaveOptions& options) {
  checkpoint::save(path, state_to_save(options), options.extra, options.rank_state);
}

SaveHandle save_async(const std::filesystem::path& path, const SaveOptions& options) {
  return CheckpointInternals::handle(
      checkpoint::save_async(path, state_to_save(options), options.extra, options.rank_state));
}

void SaveHandle::wait() const {
  save_->wait();
}

bool SaveHandle::done() const {
  return save_->done();
}

c10::IValue load(const std::filesystem::path& path, const LoadOptions& options) {
  const checkpoint::TrainingState training = training_state_of(options);
  const auto buffer = [&](const std::string& name) {
    return std::ranges::find(*training.model, name, &ModelEntry::name)->value.toTensor();
  };
  // A C++ module has no hook with which to resize a buffer, so an empty one takes any shape.
  const checkpoint::Loaded loaded =
      checkpoint::load(path, training, [&](const Fields& resized) -> std::optional<std::string> {
        for (const auto& [name, saved] : resized) {
          if (buffer(name).numel() > 0) {
            return name;
          }
        }
        return std::nullopt;
      });
  for (const auto& [name, saved] : loaded.resized) {
    const at::Tensor own = buffer(name);
    own.set_data(saved.toTensor().to(own.device(), own.scalar_type(), false, /*copy=*/true));
  }
  return loaded.extra;
}

std::vector<c10::IValue> load_rank_states(const std::filesystem::path& path) {
  return checkpoint::read_rank_states(path);
}

CheckpointManager::CheckpointManager(const std::filesystem::path& folder, int keep)
    : steps_(std::make_shared<checkpoint::StepFolders>(folder, keep)) {}

void CheckpointManager::save(std::int64_t step, const SaveOptions& options) {
  last_ = checkpoint::save_async(steps_->path_of(step), state_to_save(options), options.extra,
                                 options.rank_state, *steps_);
}

void CheckpointManager::wait() {
  if (last_) {
    last_->wait();
  }
}

std::optional<std::filesystem::path> CheckpointManager::latest(
    const std::optional<Group>& group) const {
  return steps_->latest(group ? Internals::comm(*group) : nullptr);
}

}  // namespace isograd
