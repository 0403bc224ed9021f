#pragma once

#include <ATen/core/ivalue.h>
#include <isograd/checkpoint.h>
#include <isograd/group.h>
#include <isograd/init.h>
#include <isograd/loss.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace isograd {

namespace elastic {
class Engine;
}  // namespace elastic

/// Refers to an object with `state_dict()` and `load_state_dict(value)`, which must outlive the
/// trainer. The value may be anything that a checkpoint's `extra` may be.
class StateHandle {
 public:
  template <typename Object>
    requires requires(Object& object, c10::IValue value) {
      value = object.state_dict();
      object.load_state_dict(value);
    }
  StateHandle(Object& object)  // NOLINT(google-explicit-constructor)
      : get_([&object] { return c10::IValue(object.state_dict()); }),
        set_([&object](const c10::IValue& value) { object.load_state_dict(value); }) {}

 private:
  friend class ElasticTrainer;

  std::function<c10::IValue()> get_;
  std::function<void(const c10::IValue&)> set_;
};

struct ElasticOptions {
  /// How many micro-batches a step has, over all ranks.
  std::int64_t microbatches = 1;
  /// ZeRO's stage, from 0 to 3.
  int sharding = 0;
  /// At level 3, the submodules that are gathered one at a time, through `gathered`. The other
  /// parameters are gathered for the whole of a step.
  std::vector<std::shared_ptr<torch::nn::Module>> shard_parameters = {};
  /// Keys the random generators, together with the step and the micro-batch.
  std::uint64_t seed = 0;
  /// What else a joiner and a checkpoint need, by name.
  std::map<std::string, StateHandle> state = {};
  /// A new job starts from its newest checkpoint, and one that has lost too much goes back to that.
  const CheckpointManager* checkpoints = nullptr;
  /// How the job starts, or is found.
  InitOptions init = {};
};

/// Trains a plain model on ranks that may die, freeze or join at any moment, with the result of one
/// uninterrupted process. A process has one at a time, and uses it from one thread.
///
/// It is a model to `save` and `load`, which then cover the optimizer, `steps` and `state` too.
class ElasticTrainer {
 public:
  /// Gives the loss of a micro-batch. It may depend on its arguments and on the model alone.
  using LossOf = std::function<Loss(std::int64_t step, std::int64_t index)>;

  /// Starts the job, in place of `init`, or joins one that is running. `model` is a module, and
  /// `optimizer` must outlive the trainer. Change its settings freely, but leave its steps and its
  /// state to the trainer.
  ElasticTrainer(std::shared_ptr<torch::nn::Module> model, torch::optim::Optimizer& optimizer,
                 const ElasticOptions& options);
  template <typename Contained>
  ElasticTrainer(const torch::nn::ModuleHolder<Contained>& model,
                 torch::optim::Optimizer& optimizer, const ElasticOptions& options)
      : ElasticTrainer(model.ptr(), optimizer, options) {}
  ElasticTrainer(const ElasticTrainer&) = delete;
  ElasticTrainer& operator=(const ElasticTrainer&) = delete;
  /// Leaves the job.
  ~ElasticTrainer();

  /// Collective. Runs this rank's micro-batches, averages their gradients, clips those to a norm of
  /// `max_norm`, updates the weights, and returns the mean loss. If `loss_of` throws, the other
  /// ranks get a `StepAbortedError`, and nothing has changed.
  at::Tensor step(const LossOf& loss_of, std::optional<double> max_norm = std::nullopt);

  /// How many steps are done. It goes back if the job has had to load a checkpoint.
  [[nodiscard]] std::int64_t steps() const;
  /// These three may change in any call of the trainer. A call on the group fails if a rank has
  /// been lost; the trainer's next call recovers.
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] Group group() const;

 private:
  friend class ModelHandle;
  friend bool should_stop(const ElasticTrainer& trainer);

  std::shared_ptr<torch::nn::Module> model_;
  std::shared_ptr<elastic::Engine> engine_;
};

/// Local. As `should_stop` for a group, as of the end of the last step. No lost rank can break it.
bool should_stop(const ElasticTrainer& trainer);

}  // namespace isograd
