#pragma once

#include <isograd/group.h>
#include <isograd/loss.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace isograd {

/// A gradient, an updated weight or the clipping norm that differs from what a single process
/// computes.
struct Difference {
  enum class Of : std::uint8_t { Gradient, Weight, Norm };
  enum class Cause : std::uint8_t {
    Unknown,
    NeverReduced,
    Summed,
    /// The gradient is off by a constant factor other than the number of replicas.
    Scaled,
    RankMissing,
    StageMissing,
    UnequalCounts,
    NoGradient,
    /// A single process leaves this gradient undefined, so its optimizer skips the parameter.
    ExtraGradient,
    NotFinite,
    /// A weight or the norm differs because a gradient does.
    Gradient,
    /// A weight differs although its gradient is right.
    Update,
    /// Each of several ranks of a replica has one term of the gradient, and not their sum.
    PartialNotSummed,
    /// Each micro-batch has summed the accumulated gradient over the ranks, and not only its own.
    SummedAgain,
    /// The norm counts each copy of a gradient that several ranks have.
    CountedTwice,
  };

  /// The parameter's name, or "norm".
  std::string name;
  Of of = Of::Gradient;
  /// The relative error, on the rank where it is largest: the norm of the difference, divided by
  /// the norm of the single process's gradient or of its change to the weight.
  double error = 0;
  /// The ranks of the group on which it differs.
  std::vector<int> ranks;
  /// The likely cause, as diagnosed on the lowest of those ranks.
  Cause cause = Cause::Unknown;
  /// A sentence with all of the above.
  std::string message;
};

/// The result of `verify`, which is the same on all ranks.
struct [[nodiscard]] Verification {
  /// Gradients first, in the model's order.
  std::vector<Difference> differences;
  /// Whether the comparison was made with dropout off, because the distributed step draws other
  /// masks than a single process does.
  bool without_dropout = false;
  /// The verdict, and a line for each of the first differences.
  std::string summary;

  [[nodiscard]] bool ok() const { return differences.empty(); }
};

/// What the step under test returns: its optimizer, which must not have stepped. If that is null,
/// the ranks use one from `VerifyOptions::optimizer`.
struct StepResult : std::shared_ptr<torch::optim::Optimizer> {
  template <typename Pointer>
    requires(!std::same_as<Pointer, StepResult> &&
             std::convertible_to<Pointer, std::shared_ptr<torch::optim::Optimizer>>)
  // NOLINTNEXTLINE(google-explicit-constructor)
  StepResult(Pointer optimizer, at::Tensor norm = {})
      : shared_ptr(std::move(optimizer)), norm(std::move(norm)) {}

  /// With a `max_norm`: the norm that the step's clipping has found.
  at::Tensor norm;
};

template <typename Model>
struct VerifyOptions {
  /// The distributed step under test. It sets a new model up for distributed training, and runs
  /// forward and backward for each micro-batch. The default is a `DataParallel` with this rank's
  /// losses.
  std::function<StepResult(Model&)> step;
  /// Makes the single process's optimizer. By default it is SGD with a learning rate of 1.
  std::function<std::shared_ptr<torch::optim::Optimizer>(const std::vector<at::Tensor>&)> optimizer;
  /// The number of data-parallel replicas, each with a batch of its own. By default one for each
  /// rank; a pipeline or tensor parallelism has fewer.
  std::optional<int> replicas;
  /// The largest error that counts as rounding. By default it follows the least precise dtype
  /// in the model's computation.
  std::optional<double> tolerance;
  /// How many losses each replica accumulates. Micro-batch `k` of a replica is the batch
  /// `replica * microbatches + k`.
  int microbatches = 1;
  /// If set, the step clips the gradients to this 2-norm, and the norm that it returns is checked.
  std::optional<double> max_norm;
  /// For tensor parallelism: makes the step's model, whose layers are split. Its parameters have
  /// the names of the whole model's, and get their slices of its values.
  std::function<Model()> make_parallel;
};

namespace detail {

using OptimizerFactory = decltype(VerifyOptions<int>::optimizer);

/// A new model, and the caller's functions bound to it. `step` may be null.
struct Candidate {
  std::shared_ptr<torch::nn::Module> module;
  std::function<Loss(int)> loss;
  std::function<StepResult()> step;
};

struct VerifySettings {
  /// Whether the user gave a step function. Without one, a replica must be one rank.
  bool has_own_step = false;
  std::optional<int> replicas;
  std::optional<double> tolerance;
  int microbatches = 1;
  std::optional<double> max_norm;
};

/// `make_parallel` may be null.
Verification verify(const std::function<Candidate()>& make,
                    const std::function<Candidate()>& make_parallel,
                    const OptimizerFactory& optimizer, const Group& group,
                    const VerifySettings& settings);

}  // namespace detail

/// Collective. Takes a distributed step, and the same step as one process would, and compares every
/// gradient and updated weight. Rank 0 prints the summary if they differ.
///
/// `make_model()` returns a new module holder or `shared_ptr`, which gets rank 0's values.
/// `loss(model, batch)` returns that batch's mean loss as a `Loss`. Without micro-batches, `batch`
/// is a replica. Every rank calls it for all
/// batches, perhaps several times, and must get the same batch each time. The CPU's random
/// generator is left as it was.
template <std::invocable Factory, typename LossFunction>
Verification verify(Factory make_model, LossFunction loss, const Group& group,
                    const VerifyOptions<std::invoke_result_t<Factory>>& options = {}) {
  using Model = std::invoke_result_t<Factory>;
  const auto candidate_of = [&](Model made) {
    const auto model = std::make_shared<Model>(std::move(made));
    detail::Candidate candidate;
    if constexpr (requires { model->ptr(); }) {
      candidate.module = model->ptr();
    } else {
      candidate.module = *model;
    }
    candidate.loss = [&loss, model](int batch) -> Loss { return loss(*model, batch); };
    if (options.step) {
      candidate.step = [&options, model] { return options.step(*model); };
    }
    return candidate;
  };
  std::function<detail::Candidate()> make_parallel;
  if (options.make_parallel) {
    make_parallel = [&] { return candidate_of(options.make_parallel()); };
  }
  return detail::verify([&] { return candidate_of(make_model()); }, make_parallel,
                        options.optimizer, group,
                        {options.step != nullptr, options.replicas, options.tolerance,
                         options.microbatches, options.max_norm});
}

}  // namespace isograd
