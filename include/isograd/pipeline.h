#pragma once

#include <isograd/group.h>
#include <isograd/loss.h>
#include <torch/nn/modules/container/any.h>
#include <torch/ordered_dict.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace torch::nn {
class Sequential;
}  // namespace torch::nn

namespace isograd {

class ShardedOptimizer;

enum class Schedule : std::uint8_t { OneForwardOneBackward, GPipe, Interleaved };

/// What happens to a weight that several stages use. Either way its gradient is summed over all.
enum class Shared : std::uint8_t {
  /// Each of those stages has it among its parameters, and all must update it in the same way.
  Replicate,
  /// Only the first of those stages has it among its parameters, and sends it to the others in each
  /// call.
  Transmit,
};

/// How a loss combines the items of its micro-batch.
enum class LossReduction : std::uint8_t { Mean, Sum };

struct PipelineOptions {
  /// The number of stages, by default one for each rank. With fewer, the ranks form several
  /// data-parallel replicas of the pipeline.
  std::optional<int> stages;
  /// How many micro-batches a batch is split into, by default four for each stage. A batch with
  /// fewer rows has one micro-batch for each row.
  std::optional<int> microbatches;
  Schedule schedule = Schedule::OneForwardOneBackward;
  /// How many chunks of the model (virtual stages) each stage runs. The interleaved schedule has 2
  /// by default.
  std::optional<int> chunks;
  /// How many layers each chunk has, in the model's order. By default the chunks get about equally
  /// many parameters or, if a layer is given by a factory, equally many layers.
  std::vector<int> balance;
  Shared shared = Shared::Replicate;
  LossReduction reduction = LossReduction::Mean;
  /// Activation checkpointing: whether a stage keeps only its inputs, and runs forward again before
  /// backward.
  bool recompute = false;
  /// Where this rank's layers are moved.
  std::optional<c10::Device> device;
  /// As in `DataParallelOptions`.
  std::int64_t bucket_bytes = std::int64_t{25} << 20;
  std::optional<bool> overlap;
  bool check_drift = true;
  bool check_finite = true;
};

/// A tensor of a pipeline's batch that is not split, such as a mask that all rows share. Every
/// micro-batch gets a copy of it: `pipeline.forward_backward({tokens, Whole{mask}}, targets)`.
struct Whole {
  at::Tensor tensor;
};

/// Pipeline parallelism: trains a chain of layers on a group's ranks. Each rank runs one stage of
/// one data-parallel replica.
///
/// Each layer takes what the one before it returns. Between stages that must be a tensor, a vector
/// of tensors, or a tuple of two to four tensors. A tensor that several layers hold is recognised
/// as a shared weight. Calls are collective over the whole group, and every rank of a replica
/// passes that replica's batch, which is split along dimension 0. Copies of this object are handles
/// to the same pipeline. Use one thread at a time.
class Pipeline {
 public:
  using Tensors = std::vector<at::Tensor>;

  /// A module, or a factory that makes one. Only the ranks that run the layer call its factory.
  /// They call it twice: a weight that both results hold is shared with other layers, and not the
  /// layer's own.
  class Layer {
   public:
    // NOLINTBEGIN(google-explicit-constructor)
    template <typename Module>
      requires std::constructible_from<torch::nn::AnyModule, Module>
    Layer(Module module)  // NOLINT(performance-unnecessary-value-param): some types are moved.
        : module_(std::move(module)) {}
    template <typename Factory>
      requires(!std::constructible_from<torch::nn::AnyModule, Factory> && std::invocable<Factory>)
    Layer(Factory factory) : factory_([=] { return torch::nn::AnyModule(factory()); }) {}
    // NOLINTEND(google-explicit-constructor)

   private:
    friend struct PipelineInternals;

    torch::nn::AnyModule module_;
    std::function<torch::nn::AnyModule()> factory_;
  };

  /// A function of the last layer's output and the targets: of two tensors, or of two vectors.
  /// It returns a `Loss`, whose count is by default the micro-batch's number of rows.
  class LossFunction {
   public:
    // NOLINTBEGIN(google-explicit-constructor)
    template <std::invocable<const Tensors&, const Tensors&> Function>
    LossFunction(Function function) : function_(std::move(function)) {}
    template <std::invocable<const at::Tensor&, const at::Tensor&> Function>
    LossFunction(Function function)
        : function_([=](const Tensors& outputs, const Tensors& targets) {
            return function(outputs.at(0), targets.at(0));
          }) {}
    // NOLINTEND(google-explicit-constructor)

   private:
    friend class Pipeline;

    std::function<Loss(const Tensors&, const Tensors&)> function_;
  };

  /// One tensor, or several. The first layer gets several as a vector.
  struct Batch : Tensors {
    // NOLINTBEGIN(google-explicit-constructor)
    Batch(const at::Tensor& tensor) : Tensors{tensor} {}
    Batch(Tensors tensors) : Tensors(std::move(tensors)) {}
    Batch(std::initializer_list<at::Tensor> tensors) : Tensors(tensors) {}
    template <typename... Parts>
      requires(std::same_as<Parts, Whole> || ...)
    Batch(const Parts&... parts) {
      (add(parts), ...);
    }
    // NOLINTEND(google-explicit-constructor)

    /// The indices of the tensors that are not split.
    std::set<std::size_t> whole;

   private:
    void add(const at::Tensor& tensor) { push_back(tensor); }
    void add(const Whole& part) {
      whole.insert(size());
      push_back(part.tensor);
    }
  };

  /// Collective. Keeps only this rank's layers. All replicas start from the values of the first
  /// replica, and all copies of a shared weight from those of the first stage that uses it. Layers
  /// that are given as a list are named by their indices.
  Pipeline(const torch::nn::Sequential& model, LossFunction loss, const Group& group,
           const PipelineOptions& options = {});
  Pipeline(const std::vector<Layer>& layers, LossFunction loss, const Group& group,
           const PipelineOptions& options = {});

  /// This rank's position in the pipeline. These four calls are local.
  [[nodiscard]] int stage() const;
  [[nodiscard]] int stages() const;
  [[nodiscard]] int replica() const;
  [[nodiscard]] int replicas() const;
  /// The ranks that run this stage in all replicas. Pass it to a `ShardedOptimizer`.
  [[nodiscard]] Group data_group() const;
  /// The parameters that this rank updates, each once, under its first name in the unsplit model.
  [[nodiscard]] torch::OrderedDict<std::string, at::Tensor> named_parameters() const;
  [[nodiscard]] Tensors parameters() const;
  void train(bool on = true);

  /// Shards the stage's gradients among its replicas as `optimizer` does its state (level 2), and
  /// also the weights of the modules in `shard_parameters` (level 3). Modules of other stages are
  /// ignored. The pipeline gathers its layers; call a module inside one through `gathered`. Weights
  /// that stages share stay whole.
  ///
  /// Up to `keep_bytes` of the weights stay gathered for all micro-batches of a call, and the
  /// others are gathered for each use. A stage with more than `keep_bytes` of weights also reduces
  /// its gradients after each micro-batch, and not once in a call.
  void shard(ShardedOptimizer& optimizer,
             const std::vector<std::shared_ptr<torch::nn::Module>>& shard_parameters = {},
             std::int64_t keep_bytes = std::int64_t{1} << 30);

  /// Adds to `.grad` the gradient of the mean loss over all replicas' items, times `loss_scale`,
  /// and returns that loss. If any gradient is not finite, those of all stages are NaN.
  ///
  /// If a stage throws, all ranks get a `StepAbortedError`, and the gradients are as they were.
  at::Tensor forward_backward(const Batch& inputs, const Batch& targets, double loss_scale = 1);
  /// Returns the same loss as `forward_backward`, but runs no backward pass.
  at::Tensor evaluate(const Batch& inputs, const Batch& targets);
  /// Runs forward only. The last stage returns the last layer's outputs for this replica's batch,
  /// and the other stages return nothing.
  Tensors forward(const Batch& inputs);

  /// As `ShardedOptimizer::clip_grad_norm`, over all stages. A shared weight counts once.
  at::Tensor clip_grad_norm(double max_norm, double norm_type = 2);

 private:
  friend struct PipelineInternals;
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace isograd
