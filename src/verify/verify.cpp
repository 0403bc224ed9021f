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
#include "device/random.h"
#include "device/streams.h"
#include "gradients/replicas.h"
#include "gradients/sharded_gradient.h"
#include "sharding/split_weights.h"
#include "verify/measures.h"
#include "verify/reference.h"
#include "verify/report.h"

namespace isograd::verification {
namespace {

using Cause = Difference::Cause;
using Of = Difference::Of;

constexpr const char* kPurpose = "verify";
constexpr double kInfinity = std::numeric_limits<double>::infinity();

enum class Dropout : std::uint8_t { On, Off };

/// What a rank has of a gradient or a weight.
struct Piece {
  at::Tensor tensor;
  /// Of a sharded one: where this rank's elements begin.
  std::optional<std::int64_t> begin;
};

Piece gradient_of(const at::Tensor& parameter) {
  ShardedGradient* sharded = ShardedGradient::of(parameter.grad());
  return sharded != nullptr ? Piece{sharded->own(), sharded->begin()} : Piece{parameter.grad()};
}

Piece weight_of(const at::Tensor& parameter) {
  const SplitWeights* split = SplitWeights::of(parameter);
  return split != nullptr
             ? Piece{split->own(), split->split().range(split->channel()->team().rank).begin}
             : Piece{parameter};
}

/// One distributed step beside its reference.
class Trial {
 public:
  /// Collective. Gives two models the same values, and computes the reference.
  Trial(const Request& request, Channel& channel, int replicas, Dropout dropout)
      : request_(request), channel_(channel), has_stages_(replicas != channel.team().size()) {
    all_or_none(channel, "make its models", [&] { make_models(dropout); });
    if (census_.device() != c10::kCPU) {
      device_state_ = random_state(census_.device());
    }
    share_values();
    all_or_none(channel, "run the batches alone", [&] { reference_.emplace(*alone_, replicas); });
  }
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() {
    if (!device_state_.empty()) {
      set_random_state(census_.device(), device_state_);
    }
  }

  [[nodiscard]] bool is_random() const { return reference_->is_random(); }

  /// Collective. Call it once.
  std::vector<Difference> run() {
    seed_for(channel_.team().rank, census_.device());
    {
      const c10::AutoGradMode grad_mode(true);
      subject_->step();
    }
    const std::vector<at::Tensor> gradients = collect(gradient_of);
    compare_weights(gradients, compare_gradients(gradients));
    return merge(findings_, census_, channel_);
  }

 private:
  [[nodiscard]] std::size_t size() const { return census_.parameters().size(); }

  [[nodiscard]] Tolerance tolerance_of(std::size_t parameter) const {
    return {census_.parameters()[parameter].scalar_type(), request_.tolerance};
  }

  void make_models(Dropout dropout) {
    alone_ = request_.make();
    subject_ = request_.make();
    census_ = Census(subject_->model());
    const Census other(alone_->model());
    if (describe_parameters(other) != describe_parameters(census_) ||
        describe_buffers(alone_->model()) != describe_buffers(subject_->model())) {
      throw UsageError("verify got two different models. The factory must always make the same.");
    }
    for (std::size_t index = 0; index < size(); ++index) {
      const at::Tensor& parameter = census_.parameters()[index];
      if (parameter.is_same(other.parameters()[index])) {
        throw UsageError(text("verify got the parameter ", census_.name(index),
                              " twice. The factory must make a new model each time."));
      }
      if (is_sealed(parameter) || is_lazy(parameter.device())) {
        throw UsageError(text("verify cannot read the parameter ", census_.name(index),
                              ". The factory must make a whole model on an eager device."));
      }
      parameter.mutable_grad().reset();
    }
    if (dropout == Dropout::Off) {
      alone_->stop_dropout();
      subject_->stop_dropout();
    }
  }

  void share_values() {
    channel_.run(kPurpose, [&](const Session& session) {
      const char* remedy = "Give verify the same factory on every rank.";
      require_equal(session, describe_parameters(census_), remedy);
      require_equal(session, describe_buffers(subject_->model()), remedy);
      const ModelLists<at::Tensor> from = subject_->model().tensors();
      const ModelLists<at::Tensor> to = alone_->model().tensors();
      for (const auto list :
           {&ModelLists<at::Tensor>::parameters, &ModelLists<at::Tensor>::buffers}) {
        broadcast_tensors(session, from.*list, 0);
        for (std::size_t index = 0; index < (from.*list).size(); ++index) {
          const at::Tensor& source = (from.*list)[index];
          // An expanded constant could not be written to.
          if (const at::Tensor& target = (to.*list)[index];
              !target.is_sparse() && !target.equal(source)) {
            copy_values(target, source);
          }
        }
      }
    });
    before_ = c10::fmap(census_.parameters(), values_of);
  }

  /// Collective. The values of each parameter's piece, whole even if it is sharded.
  std::vector<at::Tensor> collect(Piece (*piece_of)(const at::Tensor&)) {
    std::vector<Piece> pieces;
    all_or_none(channel_, "read its gradients",
                [&] { pieces = c10::fmap(census_.parameters(), piece_of); });
    const std::vector<std::int64_t> sharded =
        reduce([&](std::size_t index) { return pieces[index].begin ? 1 : 0; }, ReduceOp::Max);
    std::vector<at::Tensor> all(size());
    for (std::size_t index = 0; index < size(); ++index) {
      const auto& [tensor, begin] = pieces[index];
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
      begin ? put_own() : void();
      channel_.run(Operation::all_reduce(whole, ReduceOp::Max));
      if (begin) {
        put_own();
        all[index] = whole;
      }
    }
    return all;
  }

  /// Collective, over a number for each parameter.
  template <typename NumberOf>
  std::vector<std::int64_t> reduce(NumberOf number_of, ReduceOp op) {
    std::vector<std::int64_t> numbers(size());
    for (std::size_t index = 0; index < size(); ++index) {
      numbers[index] = number_of(index);
    }
    const at::Tensor tensor = at::tensor(numbers);
    channel_.run(Operation::all_reduce(tensor, op));
    std::copy_n(tensor.const_data_ptr<std::int64_t>(), size(), numbers.begin());
    return numbers;
  }

  /// Returns the gradients for the reference's update. Those that are right are the step's own,
  /// because Adam turns the rounding of a small gradient into a whole step.
  std::vector<at::Tensor> compare_gradients(const std::vector<at::Tensor>& actual) {
    const auto over_holders = [&](auto number_of, std::int64_t otherwise, ReduceOp op) {
      return reduce(
          [&](std::size_t index) {
            return actual[index].defined() ? number_of(actual[index]) : otherwise;
          },
          op);
    };
    const auto sum_of = [](const at::Tensor& all) {
      return static_cast<std::int64_t>(checksum(all));
    };
    const auto holders =
        over_holders([](const at::Tensor&) { return std::int64_t{1}; }, 0, ReduceOp::Sum);
    const auto least = over_holders(sum_of, INT64_MAX, ReduceOp::Min);
    const auto most = over_holders(sum_of, INT64_MIN, ReduceOp::Max);

    std::vector<at::Tensor> trusted(size());
    std::map<std::size_t, at::Tensor> wrong;
    for (std::size_t index = 0; index < size(); ++index) {
      const bool is_elsewhere = has_stages_ && !actual[index].defined() &&
                                holders[index] >= request_.replicas.value_or(0);
      const auto finding = is_elsewhere ? std::nullopt : judge(index, actual[index]);
      trusted[index] = finding || is_elsewhere ? reference_->gradient(index).values : actual[index];
      if (finding) {
        findings_[{Of::Gradient, index}] = *finding;
      }
      if (finding && finding->diagnosis.cause == Cause::Unknown) {
        wrong[index] = actual[index];
      }
    }
    for (auto& [index, evidence] : reference_->examine(wrong)) {
      evidence.ranks_agree = least[index] == most[index];
      evidence.has_stages = has_stages_;
      evidence.tolerance = tolerance_of(index).relative();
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
    if (tolerance_of(index).admits_gradient(actual, expected, terms, reference_->typical())) {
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
    subject_->update(c10::fmap(held, [&](std::size_t at) { return census_.parameters()[at]; }));
    const std::vector<at::Tensor> actual = collect(weight_of);
    std::vector<at::Tensor> updated;
    all_or_none(channel_, "update one process's weights",
                [&] { updated = reference_->update(trusted); });
    for (const std::size_t index : held) {
      const at::Tensor expected = values_of(updated[index]);
      if (!expected.is_floating_point() ||
          tolerance_of(index).admits_weight(actual[index], expected, before_[index])) {
        continue;
      }
      Finding& finding = findings_[{Of::Weight, index}];
      finding.error = error_of(actual[index], expected, norm_of(expected - before_[index]));
      if (findings_.contains({Of::Gradient, index})) {
        finding.diagnosis = {Cause::Gradient, "Its gradient differs."};
      } else if (!std::isfinite(norm_of(expected))) {
        finding.diagnosis = {Cause::NotFinite, "One process's optimizer makes it not finite."};
      } else {
        finding.diagnosis = {Cause::Update,
                             "Its gradient is right, so compare the optimizers' parameters and "
                             "settings, and look for an edit in the step."};
      }
    }
  }

  const Request& request_;
  Channel& channel_;
  const bool has_stages_;
  std::unique_ptr<Specimen> alone_;
  std::unique_ptr<Specimen> subject_;
  /// Of the subject, from before its step.
  Census census_;
  std::vector<at::Tensor> before_;
  std::vector<at::Tensor> device_state_;
  std::optional<Reference> reference_;
  Findings findings_;
};

int replicas_of(const Request& request, int ranks) {
  const int replicas = request.replicas.value_or(ranks);
  if (replicas < 1 || ranks % replicas != 0) {
    throw UsageError(
        text("verify got ", replicas, " replicas, but they must divide the ", ranks, " ranks."));
  }
  if (replicas != ranks && !request.has_own_step) {
    throw UsageError("verify needs a step if a replica is several ranks.");
  }
  if (!(request.tolerance.value_or(0) >= 0 && request.tolerance.value_or(0) < 1)) {
    throw UsageError(text("verify got a tolerance of ", request.tolerance.value_or(0),
                          ", but it must be at least 0 and below 1."));
  }
  return replicas;
}

}  // namespace

Verification verify(const Request& request, Channel& channel) {
  int replicas = 0;
  all_or_none(channel, "verify", [&] { replicas = replicas_of(request, channel.team().size()); });
  channel.run(kPurpose, [&](const Session& session) {
    require_equal(session,
                  {text(replicas, " replicas"), request.has_own_step ? "a step" : "no step"},
                  "Pass the same on every rank.", "The call of verify");
  });
  const auto restore_random = c10::make_scope_exit(
      [state = random_state(c10::kCPU)] { set_random_state(c10::kCPU, state); });

  Verification result;
  for (const Dropout dropout : {Dropout::On, Dropout::Off}) {
    Trial trial(request, channel, replicas, dropout);
    result.differences = trial.run();
    result.without_dropout = dropout == Dropout::Off;
    // Micro-batches and stages draw other masks than one pass does.
    if (result.ok() || !request.has_own_step || !trial.is_random()) {
      break;
    }
  }
  result.summary = summary_of(result, replicas);
  if (!result.ok() && channel.team().rank == 0) {
    std::cerr << "isograd: " + result.summary + "\n";
  }
  return result;
}

void refuse_lone_optimizer() {
  throw UsageError(
      "verify's step returned an optimizer. Also pass `optimizer`, to make one process's.");
}

}  // namespace isograd::verification
