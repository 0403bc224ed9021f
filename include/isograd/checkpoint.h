#pragma once

#include <ATen/core/ivalue.h>
#include <isograd/group.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

namespace torch::nn {
class Module;
template <typename Contained>
class ModuleHolder;
}  // namespace torch::nn

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace isograd {

class ElasticTrainer;
class Pipeline;

namespace checkpoint {
class BackgroundSave;
class StepFolders;
}  // namespace checkpoint

/// The model to save or load. It converts from a module holder, a `shared_ptr` to a module, a
/// `torch::jit::Module`, a `Pipeline` or an `ElasticTrainer`. The default is no model.
class ModelHandle {
 public:
  ModelHandle() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  ModelHandle(std::shared_ptr<torch::nn::Module> module);
  ModelHandle(const torch::jit::Module& module);
  ModelHandle(const Pipeline& pipeline);
  ModelHandle(const ElasticTrainer& trainer);
  template <typename Derived>
  ModelHandle(const std::shared_ptr<Derived>& module)
      : ModelHandle(std::shared_ptr<torch::nn::Module>(module)) {}
  template <typename Contained>
  ModelHandle(const torch::nn::ModuleHolder<Contained>& module) : ModelHandle(module.ptr()) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct CheckpointInternals;
  struct State;

  std::shared_ptr<const State> state_;
};

struct SaveOptions {
  ModelHandle model = {};
  /// An ordinary or a sharded optimizer. It needs `model` too, which gives its parameters names.
  torch::optim::Optimizer* optimizer = nullptr;
  /// Any further state, such as the step number. Only rank 0's is saved. It may be None, a bool,
  /// int, double, string or tensor, or a list, tuple or dict of such values, with strings or ints
  /// as keys.
  c10::IValue extra = {};
  /// State that differs between ranks, such as a random generator's, of the same types as `extra`.
  /// Every rank's is saved.
  c10::IValue rank_state = {};
  /// The ranks that save together. By default the group of the pipeline, of the sharded optimizer,
  /// of the sharded parameters or of the model's `DataParallel`. With none of those the call is
  /// local.
  std::optional<Group> group = {};
  /// Leaves out the parameters that need no gradient. `load` then leaves them as they are.
  bool exclude_frozen = false;
};

/// The fields are as in `SaveOptions`. A model or an optimizer that is left out is not read.
struct LoadOptions {
  ModelHandle model = {};
  torch::optim::Optimizer* optimizer = nullptr;
  std::optional<Group> group = {};
};

/// Collective. Writes a checkpoint to the folder `path`, atomically and durably, replacing any
/// checkpoint that is there. If any rank fails, all get an error that is not fatal, and the
/// previous checkpoint stays. After a fatal error it is local, and saves what this rank has in
/// full.
void save(const std::filesystem::path& path, const SaveOptions& options);

/// A save that runs in the background. Dropping the handle does not stop it.
class SaveHandle {
 public:
  /// Local. Blocks until the checkpoint is durable, or throws the error that all ranks get.
  void wait() const;
  /// Local. Whether `wait` would not block. Ranks may see this change at different moments.
  [[nodiscard]] bool done() const;

 private:
  friend struct CheckpointInternals;
  explicit SaveHandle(std::shared_ptr<checkpoint::BackgroundSave> save) : save_(std::move(save)) {}

  std::shared_ptr<checkpoint::BackgroundSave> save_;
};

/// Collective. As `save`, but returns once this rank has copied its share, and writes the copy on
/// another thread. The next save or load and the process's exit wait for it. If it fails and no
/// `wait` has thrown the error, the next save does.
SaveHandle save_async(const std::filesystem::path& path, const SaveOptions& options);

/// Collective. Restores a checkpoint that any number of ranks saved at any level of sharding, and
/// returns its `extra`, with tensors on the CPU. If the checkpoint is damaged or does not fit, all
/// ranks get an error that is not fatal, and nothing has changed.
///
/// `path` may also be a safetensors file, or a folder with `model.safetensors` or with shards and
/// their index. These restore only a model, and the result is None.
c10::IValue load(const std::filesystem::path& path, const LoadOptions& options = {});

/// Local. The `rank_state` of each rank that saved the checkpoint.
std::vector<c10::IValue> load_rank_states(const std::filesystem::path& path);

/// Keeps a run's newest `keep` checkpoints, each in a subfolder of `folder` named for its step.
class CheckpointManager {
 public:
  explicit CheckpointManager(const std::filesystem::path& folder, int keep = 3);

  /// Collective. As `save_async`. Once the checkpoint is durable, it removes the older ones that a
  /// manager has made and that are not to be kept.
  void save(std::int64_t step, const SaveOptions& options);
  /// Local. As `SaveHandle::wait` for the last `save` that started, if any.
  void wait();
  /// The whole checkpoint with the highest step, if there is one. It reads all of that checkpoint,
  /// and warns of those that it skips. Local, or collective over `group`, whose ranks then share
  /// the reading.
  [[nodiscard]] std::optional<std::filesystem::path> latest(
      const std::optional<Group>& group = std::nullopt) const;

 private:
  friend class ElasticTrainer;

  std::shared_ptr<const checkpoint::StepFolders> steps_;
  std::shared_ptr<checkpoint::BackgroundSave> last_;
};

}  // namespace isograd
