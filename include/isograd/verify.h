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
#include <vector>

namespace isograd {

/// A gradient or an updated weight that differs from what a single process computes.
struct Difference {
  enum class Of : std::uint8_t { Gradient, Weight };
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
    /// These two are for a weight: its gradient differs too, or only the update does.
    Gradient,
    Update,
  };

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

template <typename Model>
struct VerifyOptions {
  /// The distributed step under test. It sets a new model up for distributed training, and runs
  /// forward and backward once. It returns its optimizer, which must not have stepped, or null to
  /// use one from `optimizer`. The default is a `DataParallel` with this rank's loss.
  std::function<std::shared_ptr<torch::optim::Optimizer>(Model&)> step;
  /// Makes the single process's optimizer. By default it is SGD with a learning rate of 1.
  std::function<std::shared_ptr<torch::optim::Optimizer>(const std::vector<at::Tensor>&)> optimizer;
  /// The number of data-parallel replicas, each with a batch of its own. By default one for each
  /// rank; a pipeline has fewer.
  std::optional<int> replicas;
  /// The largest error that counts as rounding. By default it follows the least precise dtype
  /// in the model's computation.
  std::optional<double> tolerance;
};

namespace detail {

using OptimizerFactory = decltype(VerifyOptions<int>::optimizer);

/// A new model, and the caller's functions bound to it. `step` may be null.
struct Candidate {
  std::shared_ptr<torch::nn::Module> module;
  std::function<Loss(int)> loss;
  std::function<std::shared_ptr<torch::optim::Optimizer>()> step;
};

Verification verify(const std::function<Candidate()>& make, const OptimizerFactory& optimizer,
                    const Group& group, bool has_own_step, std::optional<int> replicas,
                    std::optional<double> tolerance);

}  // namespace detail

/// Collective. Takes a distributed step, and the same step as one process would, and compares every
/// gradient and updated weight. Rank 0 prints the summary if they differ.
///
/// `make_model()` returns a new module holder or `shared_ptr`, which gets rank 0's values.
/// `loss(model, replica)` returns that replica's mean loss as a `Loss`. Every rank calls it for all
/// replicas, perhaps several times, and must get the same batch each time. The CPU's random
/// generator is left as it was.
template <std::invocable Factory, typename LossFunction>
Verification verify(Factory make_model, LossFunction loss, const Group& group,
                    const VerifyOptions<std::invoke_result_t<Factory>>& options = {}) {
  using Model = std::invoke_result_t<Factory>;
  const auto make = [&] {
    const auto model = std::make_shared<Model>(make_model());
    detail::Candidate candidate;
    if constexpr (requires { model->ptr(); }) {
      candidate.module = model->ptr();
    } else {
      candidate.module = *model;
    }
    candidate.loss = [&loss, model](int replica) -> Loss { return loss(*model, replica); };
    if (options.step) {
      candidate.step = [&options, model] { return options.step(*model); };
    }
    return candidate;
  };
  return detail::verify(make, options.optimizer, group, options.step != nullptr, options.replicas,
                        options.tolerance);
}

}  // namespace isograd
