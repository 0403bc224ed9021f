#include "verify/verify.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/error.h>

#include <algorithm>
#include <iostream>
#include <limits>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/storage.h"
#include "device/random.h"
#include "device/streams.h"
#include "gradients/dtype_observer.h"
#include "gradients/gradient_accessor.h"
#include "gradients/param_layout.h"
#include "gradients/replicas.h"
#include "sharding/sharded_param.h"
#include "verify/measures.h"
#include "verify/reference.h"
#include "verify/report.h"

namespace isograd::verification {
namespace {

using Cause = Difference::Cause;
using Of = Difference::Of;

constexpr const char* kPurpose = "verify";
constexpr double kInfinity = std::numeric_limits<double>::infinity();

enum class Dropout : std::uint8_t { On, ZeroRates, Evaluation };

/// What a rank has of a gradient or a weight.
struct LocalValues {
  at::Tensor tensor;
  /// Set if it is sharded: the index of this rank's first element.
  std::optional<std::int64_t> begin;
};

LocalValues gradient_of(const at::Tensor& parameter) {
  const GradientAccessor gradient(parameter);
  return {gradient.values(), gradient.first_own_element()};
}

LocalValues weight_of(const at::Tensor& parameter) {
  if (!parameter.is_floating_point() && !parameter.is_complex()) {
    return {};
  }
  const std::optional<FlatShards> shards = layout_of(parameter).weights;
  return {local_weights(parameter), shards ? std::optional(shards->own().begin) : std::nullopt};
}

/// Takes one distributed step, and compares its gradients and weights with a `ReferenceRun`.
class StepComparison {
 public:
  /// Collective. Gives two models the same values, and computes the reference.
  StepComparison(const VerifyArguments& arguments, Communicator& comm, int replicas,
                 Dropout dropout)
      : arguments_(arguments), comm_(comm), has_stages_(replicas != comm.info().size()) {
    all_or_none(comm, "make its models", [&] { make_models(dropout); });
    if (snapshot_.device() != c10::kCPU) {
      device_state_ = random_state(snapshot_.device());
    }
    share_values();
    all_or_none(comm, "run the batches alone",
                [&] { reference_.emplace(*single_process_, replicas); });
    compare_references();
  }
  StepComparison(const StepComparison&) = delete;
  StepComparison& operator=(const StepComparison&) = delete;
  ~StepComparison() {
    if (!device_state_.empty()) {
      set_random_state(snapshot_.device(), device_state_);
    }
  }

  /// Collective.
  [[nodiscard]] bool is_random() { return on_any_rank(reference_->is_random()); }

  /// Whether one process has a gradient for the parameter of this name.
  [[nodiscard]] bool uses(const std::string& name) const {
    for (std::size_t index = 0; index < size(); ++index) {
      if (snapshot_.name(index) == name) {
        return reference_->gradient(index).values.defined();
      }
    }
    return false;
  }

  /// Collective. Call it once.
  std::vector<Difference> run() {
    seed_for(comm_.info().rank, snapshot_.device());
    const c10::AutoGradMode grad_mode(true);
    const auto is_sharded = [](const at::Tensor& parameter) {
      return GradientAccessor(parameter).first_own_element().has_value();
    };
    DtypeObserver wrappers;
    if (!distributed_->step() && std::ranges::any_of(snapshot_.parameters(), is_sharded)) {
      throw UsageError("verify's step has sharded the gradients. Have it return its optimizer.");
    }
    dtype_ = reference_->dtype();
    for (const at::ScalarType dtype : wrappers.dtypes()) {
      dtype_ = coarser(dtype_, dtype);
    }
    const std::vector<at::Tensor> gradients = collect(gradient_of);
    compare_weights(gradients, compare_gradients(gradients));
    return merge(findings_, snapshot_, comm_);
  }

 private:
  [[nodiscard]] std::size_t size() const { return snapshot_.parameters().size(); }

  [[nodiscard]] Tolerance gradient_tolerance() const { return {dtype_, arguments_.tolerance}; }

  /// Collective.
  bool on_any_rank(bool fact) {
    const at::Tensor any = at::tensor({fact ? 1 : 0});
    comm_.run(Operation::all_reduce(any, ReduceOp::Max), kPurpose);
    return any.item<int>() != 0;
  }

  void make_models(Dropout dropout) {
    // The same seed gives both models the same random values outside their parameters and buffers.
    for (std::unique_ptr<ModelUnderTest>* tested : {&single_process_, &distributed_}) {
      seed_for(-1, c10::kCPU);
      *tested = arguments_.make();
      if (dropout != Dropout::On) {
        (*tested)->zero_dropout();
      }
      if (dropout == Dropout::Evaluation) {
        (*tested)->stop_training();
      }
    }
    snapshot_ = ParameterSnapshot(distributed_->model());
    const ParameterSnapshot other(single_process_->model());
    if (describe_parameters(other) != describe_parameters(snapshot_) ||
        describe_buffers(single_process_->model()) != describe_buffers(distributed_->model())) {
      throw UsageError("verify got two different models. The factory must always make the same.");
    }
    for (std::size_t index = 0; index < size(); ++index) {
      const at::Tensor& parameter = snapshot_.parameters()[index];
      if (parameter.is_same(other.parameters()[index])) {
        throw UsageError(text("verify got the parameter ", snapshot_.name(index),
                              " twice. The factory must make a new model each time."));
      }
      if (is_sealed(parameter) || is_lazy(parameter.device())) {
        throw UsageError(text("verify cannot read the parameter ", snapshot_.name(index),
                              ". The factory must make a whole model on an eager device."));
      }
      parameter.mutable_grad().reset();
    }
  }

  void share_values() {
    comm_.run(kPurpose, [&](const CallScope& scope) {
      const char* remedy = "Give verify the same factory on every rank.";
      require_equal(scope, describe_parameters(snapshot_), remedy);
      require_equal(scope, describe_buffers(distributed_->model()), remedy);
      const ModelLists<at::Tensor> from = distributed_->model().tensors();
      const ModelLists<at::Tensor> to = single_process_->model().tensors();
      for (const auto list :
           {&ModelLists<at::Tensor>::parameters, &ModelLists<at::Tensor>::buffers}) {
        broadcast_tensors(scope, from.*list, 0);
        for (std::size_t index = 0; index < (from.*list).size(); ++index) {
          take_values((to.*list)[index], (from.*list)[index]);
        }
      }
    });
    before_ = c10::fmap(snapshot_.parameters(), values_of);
  }

  /// Collective. Checks that all ranks have computed the same reference. If the loss chose its
  /// batch by rank, each rank could otherwise pass against a reference of its own.
  void compare_references() {
    const at::Tensor own = reference_->sketch();
    const at::Tensor first = own.clone();
    comm_.run(Operation::broadcast(comm_.info(), first, 0), kPurpose);
    // Far above rounding, which ranks with different processors may do differently.
    constexpr double kUnrelated = 0.1;
    all_or_none(comm_, "repeat rank 0's batches", [&] {
      if (norm_of(own - first) > kUnrelated * norm_of(first)) {
        throw UsageError(
            "verify got other gradients than rank 0 for the same replicas. Have the loss choose "
            "its batch by its second argument alone.");
      }
    });
  }

  /// Collective. Each parameter's gradient or weight, as `values_of` gives it. Shards are gathered.
  std::vector<at::Tensor> collect(LocalValues (*local_values_of)(const at::Tensor&)) {
    std::vector<LocalValues> local;
    all_or_none(comm_, "read its gradients",
                [&] { local = c10::fmap(snapshot_.parameters(), local_values_of); });
    const std::vector<std::int64_t> sharded =
        reduce([&](std::size_t index) { return local[index].begin ? 1 : 0; }, ReduceOp::Max);
    std::vector<at::Tensor> all(size());
    for (std::size_t index = 0; index < size(); ++index) {
      const auto& [tensor, begin] = local[index];
      // A pipeline may have dropped the other stages' weights.
      all[index] = tensor.defined() && !tensor.is_meta() ? values_of(tensor) : at::Tensor();
      if (sharded[index] == 0) {
        continue;
      }
      // Not a sum, in which the errors of several owners could cancel.
      const at::Tensor whole = at::full_like(before_[index], -kInfinity);
      const auto put_own = [&] {
        const std::int64_t start = begin.value_or(0) * (tensor.is_complex() ? 2 : 1);
        whole.narrow(0, start, all[index].numel()).copy_(all[index]);
      };
      if (begin) {
        put_own();
      }
      comm_.run(Operation::all_reduce(whole, ReduceOp::Max), kPurpose);
      if (begin) {
        put_own();
        all[index] = whole;
      }
    }
    return all;
  }

  /// Collective. All-reduces one number for each parameter.
  template <typename NumberOf>
  std::vector<std::int64_t> reduce(NumberOf number_of, ReduceOp op) {
    std::vector<std::int64_t> numbers(size());
    for (std::size_t index = 0; index < size(); ++index) {
      numbers[index] = number_of(index);
    }
    const at::Tensor tensor = at::tensor(numbers);
    comm_.run(Operation::all_reduce(tensor, op), kPurpose);
    std::copy_n(tensor.const_data_ptr<std::int64_t>(), size(), numbers.begin());
    return numbers;
  }

  /// Returns the gradients for the reference's update. Where the distributed gradient is right,
  /// that one is used, because Adam would turn a rounding difference in a tiny gradient into a
  /// full-sized update.
  std::vector<at::Tensor> compare_gradients(const std::vector<at::Tensor>& actual) {
    const auto over_ranks_with_gradient = [&](auto number_of, std::int64_t otherwise, ReduceOp op) {
      return reduce(
          [&](std::size_t index) {
            return actual[index].defined() ? number_of(actual[index]) : otherwise;
          },
          op);
    };
    const auto sum_of = [](const at::Tensor& all) {
      return static_cast<std::int64_t>(checksum(all));
    };
    const auto copies = over_ranks_with_gradient([](const at::Tensor&) { return std::int64_t{1}; },
                                                 0, ReduceOp::Sum);
    const auto least = over_ranks_with_gradient(sum_of, INT64_MAX, ReduceOp::Min);
    const auto most = over_ranks_with_gradient(sum_of, INT64_MIN, ReduceOp::Max);

    std::vector<at::Tensor> trusted(size());
    std::map<std::size_t, at::Tensor> wrong;
    for (std::size_t index = 0; index < size(); ++index) {
      const bool is_elsewhere = has_stages_ && !actual[index].defined() &&
                                copies[index] >= arguments_.replicas.value_or(0);
      const auto finding = is_elsewhere ? std::nullopt : judge(index, actual[index]);
      trusted[index] = finding || is_elsewhere ? reference_->gradient(index).values : actual[index];
      if (finding) {
        findings_[{Of::Gradient, index}] = *finding;
      }
      if (finding && finding->diagnosis.cause == Cause::Unknown) {
        wrong[index] = actual[index];
      }
    }
    std::map<std::size_t, Evidence> examined;
    // On all ranks, since a loss may have collectives of its own.
    if (on_any_rank(!wrong.empty())) {
      all_or_none(comm_, "run the batches again", [&] { examined = reference_->examine(wrong); });
    }
    for (auto& [index, evidence] : examined) {
      evidence.ranks_agree = least[index] == most[index];
      evidence.has_stages = has_stages_;
      evidence.tolerance = gradient_tolerance().relative();
      findings_[{Of::Gradient, index}].diagnosis = diagnose(evidence);
    }
    return trusted;
  }

  [[nodiscard]] std::optional<Finding> judge(std::size_t index, const at::Tensor& actual) const {
    const auto& [expected, terms, sparse_dimensions] = reference_->gradient(index);
    if (!actual.defined() && !expected.defined()) {
      return std::nullopt;
    }
    if (!actual.defined()) {
      return Finding{1,
                     {Cause::NoGradient,
                      "It has none there, but one process has. It was never reduced, or the step "
                      "cleared it or trained a copy of the model."}};
    }
    if (!expected.defined()) {
      return Finding{kInfinity,
                     {Cause::ExtraGradient,
                      "No batch uses it, so one process has none and its optimizer skips it."}};
    }
    if (gradient_tolerance().admits_gradient(actual, expected, terms, reference_->typical())) {
      return std::nullopt;
    }
    Finding finding{error_of(actual, expected, norm_of(expected))};
    if (!std::isfinite(norm_of(actual)) || !std::isfinite(terms)) {
      finding.diagnosis = {Cause::NotFinite, std::isfinite(terms)
                                                 ? "It is not finite."
                                                 : "It is not finite in one process."};
    }
    return finding;
  }

  void compare_weights(const std::vector<at::Tensor>& gradients,
                       const std::vector<at::Tensor>& trusted) {
    std::vector<std::size_t> held;
    for (std::size_t index = 0; index < size(); ++index) {
      if (!has_stages_ || gradients[index].defined()) {
        held.push_back(index);
      }
    }
    distributed_->update(
        c10::fmap(held, [&](std::size_t at) { return snapshot_.parameters()[at]; }));
    const std::vector<at::Tensor> actual = collect(weight_of);
    std::vector<at::Tensor> updated;
    all_or_none(comm_, "update one process's weights",
                [&] { updated = reference_->update(trusted); });
    for (const std::size_t index : held) {
      const at::Tensor expected = values_of(updated[index]);
      const Tolerance tolerance(snapshot_.parameters()[index].scalar_type(), arguments_.tolerance);
      if (!actual[index].defined() ||
          tolerance.admits_weight(actual[index], expected, before_[index])) {
        continue;
      }
      Finding& finding = findings_[{Of::Weight, index}];
      finding.error = error_of(actual[index], expected, norm_of(expected - before_[index]));
      if (findings_.contains({Of::Gradient, index})) {
        finding.diagnosis = {Cause::Gradient, "Its gradient differs."};
      } else if (!std::isfinite(norm_of(actual[index]))) {
        finding.diagnosis = {Cause::NotFinite,
                             "The optimizer makes it not finite, as Adam does in float16."};
      } else {
        finding.diagnosis = {Cause::Update,
                             "Its gradient is right, so compare the optimizers' parameters and "
                             "settings, and look for an edit in the step."};
      }
    }
  }

  const VerifyArguments& arguments_;
  Communicator& comm_;
  const bool has_stages_;
  std::unique_ptr<ModelUnderTest> single_process_;
  std::unique_ptr<ModelUnderTest> distributed_;
  /// The distributed model's parameters, and their values before its step.
  ParameterSnapshot snapshot_;
  std::vector<at::Tensor> before_;
  std::vector<at::Tensor> device_state_;
  std::optional<ReferenceRun> reference_;
  /// The least precise dtype in which either model computes or reduces its gradients.
  at::ScalarType dtype_ = at::kDouble;
  Findings findings_;
};

bool could_be_noise(const Difference& difference) {
  return difference.cause == Cause::Unknown || difference.cause == Cause::NoGradient ||
         difference.cause == Cause::ExtraGradient;
}

int replicas_of(const VerifyArguments& arguments, int ranks) {
  const int replicas = arguments.replicas.value_or(ranks);
  if (replicas < 1 || ranks % replicas != 0) {
    throw UsageError(
        text("verify got ", replicas, " replicas, but they must divide the ", ranks, " ranks."));
  }
  if (replicas != ranks && !arguments.has_own_step) {
    throw UsageError("verify needs a step if a replica is several ranks.");
  }
  if (!(arguments.tolerance.value_or(0) >= 0 && arguments.tolerance.value_or(0) < 1)) {
    throw UsageError(text("verify got a tolerance of ", arguments.tolerance.value_or(0),
                          ", but it must be at least 0 and below 1."));
  }
  return replicas;
}

}  // namespace

Verification verify(const VerifyArguments& arguments, Communicator& comm) {
  int replicas = 0;
  all_or_none(comm, "verify", [&] { replicas = replicas_of(arguments, comm.info().size()); });
  comm.run(kPurpose, [&](const CallScope& scope) {
    require_equal(scope,
                  {text(replicas, " replicas"), arguments.has_own_step ? "a step" : "no step"},
                  "Pass the same on every rank.", "The call of verify");
  });
  const auto restore_random = c10::make_scope_exit(
      [state = random_state(c10::kCPU)] { set_random_state(c10::kCPU, state); });

  Verification result;
  bool may_be_noise = true;
  // Micro-batches, stages and compilers draw other random numbers than one plain pass does.
  for (const Dropout dropout : {Dropout::On, Dropout::ZeroRates, Dropout::Evaluation}) {
    if (!may_be_noise) {
      break;
    }
    StepComparison comparison(arguments, comm, replicas, dropout);
    std::vector<Difference> earlier = std::exchange(result.differences, comparison.run());
    result.without_dropout = dropout != Dropout::On;
    may_be_noise =
        comparison.is_random() && std::ranges::any_of(result.differences, could_be_noise);
    // Evaluation mode skips the parameters that only training uses, so their earlier differences
    // stay.
    std::erase_if(earlier, [&](const Difference& each) {
      return each.of == Of::Weight || could_be_noise(each) || comparison.uses(each.name);
    });
    result.differences.insert(result.differences.end(), earlier.begin(), earlier.end());
  }
  std::ranges::stable_sort(result.differences, {}, &Difference::of);
  result.summary = summary_of(result, replicas);
  if (may_be_noise) {
    result.summary +=
        "\n  The loss draws random numbers even in evaluation mode, and the step may draw others. "
        "Make them a part of the batch.";
  }
  if (!result.ok() && comm.info().rank == 0) {
    std::cerr << "isograd: " + result.summary + "\n";
  }
  return result;
}

void refuse_lone_optimizer() {
  throw UsageError(
      "verify's step returned an optimizer. Also pass `optimizer`, to make one process's.");
}

void refuse_synchronised_norm() {
  throw UsageError(
      "verify's step ran a SyncBatchNorm in training mode, which no replica's loss can repeat "
      "alone. Convert the model in the factory, and do not call train in the step.");
}

}  // namespace isograd::verification
