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
#include <string>
#include <vector>

namespace torch::nn {
class Sequential;
}  // namespace torch::nn

namespace isograd {

enum class Schedule : std::uint8_t { OneForwardOneBackward, GPipe, Interleaved };

/// What happens to a weight that several stages use. Either way its gradient is summed over all.
enum class Shared : std::uint8_t {
  /// Each of them has it among its parameters, and must update it alike.
  Replicate,
  /// The first has it, and sends it to the others in each call.
  Transmit,
};

/// How a loss combines the items of its micro-batch.
enum class LossReduction : std::uint8_t { Mean, Sum };

struct PipelineOptions {
  /// By default one for each rank. The ranks form as many replicas as they have stages for.
  std::optional<int> stages;
  /// By default four for each stage. A batch with fewer rows has one for each row.
  std::optional<int> microbatches;
  Schedule schedule = Schedule::OneForwardOneBackward;
  /// How many parts of the model a stage runs. The interleaved schedule has 2 by default.
  std::optional<int> chunks;
  /// How many layers each part has. By default they get about equally many parameters or, if a
  /// layer is given by a factory, equally many layers.
  std::vector<int> balance;
  Shared shared = Shared::Replicate;
  LossReduction reduction = LossReduction::Mean;
  /// Whether a stage keeps only its inputs, and runs forward again before backward.
  bool recompute = false;
  /// Where this rank's layers are moved.
  std::optional<c10::Device> device;
  /// As in `DataParallelOptions`.
  std::int64_t bucket_bytes = std::int64_t{25} << 20;
  std::optional<bool> overlap;
  bool check_drift = true;
  bool check_finite = true;
};

/// Trains a chain of layers on a group's ranks, as stages times replicas.
///
/// A layer takes what the one before returns. Between stages that is a tensor, a vector of tensors,
/// or a tuple of two to four. Weights that several layers have are found by identity. Calls are
/// collective over the whole group, and every rank of a replica passes that replica's batch, which
/// is split along dimension 0. Copies are handles to one pipeline. Use one thread at a time.
class Pipeline {
 public:
  using Tensors = std::vector<at::Tensor>;

  /// A module, or a function that makes one and that only the ranks which run it call. They call it
  /// twice, to tell the weights that it makes from those that it shares.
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
    // NOLINTEND(google-explicit-constructor)
  };

  /// Keeps this rank's layers. All replicas start from the values of the first, and all copies of a
  /// shared weight from those of its first user. Layers of a list are named by their indices.
  Pipeline(const torch::nn::Sequential& model, LossFunction loss, const Group& group,
           const PipelineOptions& options = {});
  Pipeline(const std::vector<Layer>& layers, LossFunction loss, const Group& group,
           const PipelineOptions& options = {});

  /// These are local.
  [[nodiscard]] int stage() const;
  [[nodiscard]] int stages() const;
  [[nodiscard]] int replica() const;
  [[nodiscard]] int replicas() const;
  /// The replicas of this stage, for a `ShardedOptimizer`.
  [[nodiscard]] Group data_group() const;
  /// Those that this rank updates, each once, under its first name in the unsplit model.
  [[nodiscard]] torch::OrderedDict<std::string, at::Tensor> named_parameters() const;
  [[nodiscard]] Tensors parameters() const;
  void train(bool on = true);

  /// Adds to `.grad` the gradient of the mean loss over all replicas' items, times `loss_scale`,
  /// and returns that loss. If any gradient is not finite, those of all stages are NaN.
  ///
  /// If a stage throws, all ranks get a `StepAbortedError`, and the gradients are as they were.
  at::Tensor forward_backward(const Batch& inputs, const Batch& targets, double loss_scale = 1);
  /// That loss, with no backward.
  at::Tensor evaluate(const Batch& inputs, const Batch& targets);
  /// The last layer's outputs for this replica's batch on the last stage, and nothing on the
  /// others.
  Tensors forward(const Batch& inputs);

  /// As `ShardedOptimizer::clip_grad_norm`, over all stages. A shared weight counts once.
  at::Tensor clip_grad_norm(double max_norm, double norm_type = 2);

 private:
  friend struct PipelineInternals;
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace isograd
