#pragma once

#include <ATen/core/ivalue.h>
#include <isograd/group.h>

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

class Pipeline;

/// A module holder, a `shared_ptr` to a module, a `torch::jit::Module`, a `Pipeline`, or no model.
class ModelHandle {
 public:
  ModelHandle() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  ModelHandle(std::shared_ptr<torch::nn::Module> module);
  ModelHandle(const torch::jit::Module& module);
  ModelHandle(const Pipeline& pipeline);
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
  /// Plain or sharded. It needs `model`, which names its parameters.
  torch::optim::Optimizer* optimizer = nullptr;
  /// Rank 0's is saved. A value is None, a bool, int, double, string or tensor, or a list, tuple or
  /// dict of values. Keys are strings or ints.
  c10::IValue extra = {};
  /// A value too. Each rank's is saved.
  c10::IValue rank_state = {};
  /// By default that of the pipeline, of the sharded optimizer, of the sharded parameters or of the
  /// model's `DataParallel`. With none of those the call is local.
  std::optional<Group> group = {};
};

/// As in `SaveOptions`. What is left out is not read.
struct LoadOptions {
  ModelHandle model = {};
  torch::optim::Optimizer* optimizer = nullptr;
  std::optional<Group> group = {};
};

/// Collective. Makes the folder `path` a checkpoint, or replaces the one that it is, atomically and
/// durably. If any rank fails, all get an error that is not fatal, and the last checkpoint stays.
void save(const std::filesystem::path& path, const SaveOptions& options);

/// Collective. Restores a checkpoint that any number of ranks saved at any level of sharding, and
/// returns its `extra`, with tensors on the CPU. If the checkpoint is damaged or does not fit, all
/// ranks get an error that is not fatal, and nothing has changed.
c10::IValue load(const std::filesystem::path& path, const LoadOptions& options = {});

/// Local. The `rank_state` of each rank that saved the checkpoint.
std::vector<c10::IValue> load_rank_states(const std::filesystem::path& path);

}  // namespace isograd
