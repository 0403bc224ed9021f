#include "verify/comparison.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/storage.h"
#include "device/random.h"
#include "device/streams.h"
#include "gradients/dtype_observer.h"
#include "gradients/gradient_accessor.h"
#include "gradients/replicas.h"

namespace isograd::verification {
namespace {

using Cause = Difference::Cause;
using Of = Difference::Of;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

void check_report(const StepReport& report, const std::optional<double>& max_norm) {
  if (report.norm.defined() && !max_norm) {
    throw UsageError("verify's step returned a norm. Also pass the `max_norm` that it clips to.");
  }
  if (max_norm && (!report.norm.defined() || report.norm.numel() != 1)) {
    throw UsageError(
        "verify got a `max_norm`, so its step must clip, and return the norm that it has found.");
  }
}

}  // namespace

StepComparison::StepComparison(const VerifyArguments& arguments, Communicator& comm, int replicas,
                               Dropout dropout)
    : arguments_(arguments),
      comm_(comm),
      replicas_(replicas),
      shares_replicas_(replicas != comm.info().size()) {
  all_or_none(comm, "make its models", [&] { make_models(dropout); });
  share_values();
  if (snapshot_.device() != c10::kCPU) {
    device_state_ = random_state(snapshot_.device());
  }
  all_or_none(comm, "run the batches alone", [&] {
    reference_.emplace(*single_process_, replicas, arguments.settings.microbatches);
  });
  compare_references();
}

StepComparison::~StepComparison() {
  if (!device_state_.empty()) {
    set_random_state(snapshot_.device(), device_state_);
  }
}

bool StepComparison::is_random() {
  return on_any_rank(reference_->is_random());
}

bool StepComparison::uses(const std::string& name) const {
  const auto found = std::ranges::find(snapshot_.names(), name);
  return found != snapshot_.names().end() &&
         reference_->gradient(found - snapshot_.names().begin()).values.defined();
}

std::vector<Difference> StepComparison::run() {
  seed_for(comm_.info().rank, snapshot_.device());
  const c10::AutoGradMode grad_mode(true);
  if (shares_replicas_) {
    step_model_->watch_gradients();
  }
  const DtypeObserver wrappers;
  const StepReport report = distributed_->step();
  dtype_ = reference_->dtype();
  for (const at::ScalarType dtype : wrappers.dtypes()) {
    dtype_ = coarser(dtype_, dtype);
  }
  all_or_none(comm_, "read its gradients", [&] { read_gradients(report); });
  compare_gradients();
  compare_weights(report.norm.defined() ? clipping_factor(compare_norm(report.norm)) : 1);
  return merge(findings_, snapshot_, comm_);
}

Tolerance StepComparison::gradient_tolerance() const {
  return {dtype_, arguments_.settings.tolerance};
}

double StepComparison::clipping_factor(double norm) const {
  const double factor = arguments_.settings.max_norm.value_or(kInfinity) / (norm + 1e-6);
  return factor > 0 && factor < 1 ? factor : 1;
}

bool StepComparison::on_any_rank(bool fact) {
  const at::Tensor any = at::tensor({fact ? 1 : 0});
  comm_.run(Operation::all_reduce(any, ReduceOp::Max), kPurpose);
  return any.item<int>() != 0;
}

template <typename NumberOf>
std::vector<std::int64_t> StepComparison::sum_over_ranks(NumberOf number_of) {
  std::vector<std::int64_t> numbers(size());
  for (std::size_t index = 0; index < size(); ++index) {
    numbers[index] = number_of(index);
  }
  const at::Tensor tensor = at::tensor(numbers);
  comm_.run(Operation::all_reduce(tensor, ReduceOp::Sum), kPurpose);
  std::copy_n(tensor.const_data_ptr<std::int64_t>(), size(), numbers.begin());
  return numbers;
}

void StepComparison::make_models(Dropout dropout) {
  const auto make = [&](const ModelFactory& factory) {
    // The same seed gives both models the same random values outside their parameters and buffers.
    seed_for(-1, c10::kCPU);
    std::unique_ptr<ModelUnderTest> tested = factory();
    if (dropout != Dropout::On) {
      tested->zero_dropout();
    }
    if (dropout == Dropout::Evaluation) {
      tested->stop_training();
    }
    return tested;
  };
  single_process_ = make(arguments_.make);
  distributed_ = make(arguments_.make_parallel ? arguments_.make_parallel : arguments_.make);

  const Model& whole = single_process_->model();
  for (const std::string& name : whole.names().parameters) {
    const at::Tensor parameter = single_process_->parameter(name);
    if (is_sealed(parameter) || is_lazy(parameter.device())) {
      throw UsageError(text("verify cannot read the parameter ", name,
                            ". The factory must make a whole model on an eager device."));
    }
    if (is_split(*single_process_, parameter)) {
      throw UsageError(text("verify needs a whole model from its factory, but ", name,
                            " is split. Split it in the step, or in `make_parallel`."));
    }
  }
  snapshot_ = ParameterSnapshot(whole);
  if (const Model& other = distributed_->model();
      !arguments_.make_parallel &&
      (describe_parameters(ParameterSnapshot(other)) != describe_parameters(snapshot_) ||
       describe_buffers(other) != describe_buffers(whole))) {
    throw UsageError("verify got two different models. The factory must always make the same.");
  }
  step_model_.emplace(*distributed_, whole);
}

void StepComparison::share_values() {
  const Model& whole = single_process_->model();
  comm_.run(kPurpose, [&](const CallScope& scope) {
    const char* remedy = "Give verify the same factory on every rank.";
    require_equal(scope, describe_parameters(snapshot_), remedy);
    require_equal(scope, describe_buffers(whole), remedy);
    broadcast_tensors(scope, snapshot_.parameters(), 0);
    broadcast_tensors(scope, whole.tensors().buffers, 0);
  });
  all_or_none(comm_, "give its models the same values",
              [&] { step_model_->take_values_of(whole); });
  before_ = c10::fmap(snapshot_.parameters(), values_of);
}

void StepComparison::compare_references() {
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

void StepComparison::read_gradients(const StepReport& report) {
  check_report(report, arguments_.settings.max_norm);
  // Undoing the step's clipping keeps a wrong norm from showing as a fault in every gradient.
  const double factor = report.norm.defined() ? clipping_factor(report.norm.item<double>()) : 1;
  if (factor != 1) {
    dtype_ = coarser(dtype_, report.norm.scalar_type());
  }
  outcomes_.resize(size());
  for (std::size_t index = 0; index < size(); ++index) {
    for (const at::Tensor& copy : step_model_->copies(index)) {
      const GradientAccessor gradient(copy);
      if (gradient.first_own_element() && !report.has_optimizer) {
        throw UsageError("verify's step has sharded the gradients. Have it return its optimizer.");
      }
      if (gradient.exists()) {
        outcomes_[index].pieces.push_back(step_model_->gradient(index, copy));
        outcomes_[index].pieces.back().values.div_(factor);
      }
      if (gradient.exists() || !shares_replicas_) {
        outcomes_[index].updated.push_back(copy);
      }
    }
  }
}

void StepComparison::compare_gradients() {
  const auto ranks =
      sum_over_ranks([&](std::size_t index) { return outcomes_[index].pieces.empty() ? 0 : 1; });
  const auto elements = sum_over_ranks([&](std::size_t index) {
    std::int64_t count = 0;
    for (const Piece& piece : outcomes_[index].pieces) {
      count += piece.values.numel();
    }
    return count;
  });
  std::map<std::size_t, WrongGradient> wrong;
  for (std::size_t index = 0; index < size(); ++index) {
    outcomes_[index].ranks = ranks[index];
    outcomes_[index].copies = elements[index] / std::max<std::int64_t>(before_[index].numel(), 1);
    if (std::optional<View> view = compare_gradient(index)) {
      wrong[index].view = std::move(*view);
    }
  }
  const auto wrong_ranks = sum_over_ranks(
      [&](std::size_t index) { return findings_.contains({Of::Gradient, index}) ? 1 : 0; });
  for (std::size_t index = 0; index < size(); ++index) {
    outcomes_[index].is_wrong_on_any_rank = wrong_ranks[index] > 0;
  }
  // On all ranks, since a loss may have collectives of its own.
  if (on_any_rank(!wrong.empty())) {
    diagnose_gradients(std::move(wrong));
  }
}

std::optional<View> StepComparison::compare_gradient(std::size_t index) {
  Outcome& outcome = outcomes_[index];
  const at::Tensor& expected = reference_->gradient(index).values;
  outcome.trusted = expected;
  if (!expected.defined()) {
    if (!outcome.pieces.empty()) {
      findings_[{Of::Gradient, index}] = {
          kInfinity,
          {Cause::ExtraGradient,
           "No batch uses it, so one process has none and its optimizer skips it."}};
    }
    return std::nullopt;
  }
  const Assembly all(comm_, outcome.pieces, expected);
  outcome.copies_agree = all.copies_agree();
  outcome.norm = norm_of(all.whole());

  const bool is_elsewhere = shares_replicas_ && outcome.ranks >= replicas_ && all.is_complete();
  if (outcome.pieces.empty() && !is_elsewhere) {
    findings_[{Of::Gradient, index}] = {
        1,
        {Cause::NoGradient,
         "It has none there, but one process has. It was never reduced, or the step cleared it or "
         "trained a copy of the model."}};
    return std::nullopt;
  }
  if (step_model_->has_lost_gradient(index)) {
    findings_[{Of::Gradient, index}] = {
        1,
        {Cause::NoGradient,
         "Backward uses a copy of it there, which ends with no gradient and so gets no update. "
         "Give every copy of a tied weight the sum of their gradients."}};
    return std::nullopt;
  }
  for (const Piece& piece : outcome.pieces) {
    const View view = all.view_of(piece);
    if (const std::optional<Finding> finding = judge(index, view)) {
      findings_[{Of::Gradient, index}] = *finding;
      outcome.trusted = expected;
      return finding->diagnosis.cause == Cause::Unknown ? std::optional(view) : std::nullopt;
    }
    outcome.trusted = view.values;
  }
  return std::nullopt;
}

std::optional<Finding> StepComparison::judge(std::size_t index, const View& actual) const {
  const auto& [expected, terms, sparse_dimensions] = reference_->gradient(index);
  if (gradient_tolerance().admits_gradient(actual.values, expected, terms, reference_->typical())) {
    return std::nullopt;
  }
  Finding finding{error_of(actual.values, expected, norm_of(actual.judged(expected)))};
  if (!std::isfinite(norm_of(actual.values)) || !std::isfinite(terms)) {
    finding.diagnosis = {Cause::NotFinite, std::isfinite(terms)
                                               ? "It is not finite."
                                               : "It is not finite in one process."};
  }
  return finding;
}

void StepComparison::diagnose_gradients(std::map<std::size_t, WrongGradient> wrong) {
  for (std::size_t index = 0; shares_replicas_ && index < size(); ++index) {
    const Outcome& outcome = outcomes_[index];
    if (outcome.is_wrong_on_any_rank && !outcome.copies_agree) {
      const at::Tensor sum = sum_of_pieces(comm_, outcome.pieces, before_[index]);
      if (const auto found = wrong.find(index); found != wrong.end()) {
        found->second.mean_of_copies = sum / outcome.copies;
      }
    }
  }
  std::map<std::size_t, Evidence> examined;
  all_or_none(comm_, "run the batches again", [&] { examined = reference_->examine(wrong); });
  for (auto& [index, evidence] : examined) {
    evidence.ranks_agree = outcomes_[index].copies_agree;
    evidence.ranks_per_replica = comm_.info().size() / replicas_;
    evidence.tolerance = gradient_tolerance().relative();
    findings_[{Of::Gradient, index}].diagnosis = diagnose(evidence);
  }
}

double StepComparison::compare_norm(const at::Tensor& reported) {
  // The step's own gradients give the norm where they are right. Their rounding then plays no part,
  // and the tolerance is only that of the dtypes in which they are kept and measured.
  NormEvidence evidence{.actual = reported.item<double>()};
  at::ScalarType dtype = coarser(at::kDouble, reported.scalar_type());
  for (std::size_t index = 0; index < size(); ++index) {
    const Outcome& outcome = outcomes_[index];
    const at::Tensor& expected = reference_->gradient(index).values;
    const double norm =
        outcome.is_wrong_on_any_rank && expected.defined() ? norm_of(expected) : outcome.norm;
    evidence.squares[outcome.copies] += norm * norm;
    evidence.expected = std::hypot(evidence.expected, norm);
    for (const Piece& piece : outcome.pieces) {
      evidence.own = std::hypot(evidence.own, norm_of(piece.values));
      dtype = coarser(dtype, piece.dtype);
    }
  }
  evidence.tolerance = Tolerance(dtype, arguments_.settings.tolerance).relative();
  const double distance = std::abs(evidence.actual - evidence.expected);
  const bool is_right = distance <= evidence.tolerance * evidence.expected;
  is_norm_wrong_on_any_rank_ = on_any_rank(!is_right);
  if (is_right) {
    return evidence.actual;
  }
  findings_[{Of::Norm, 0}] = {std::isfinite(distance) ? distance / evidence.expected : kInfinity,
                              std::ranges::any_of(outcomes_, &Outcome::is_wrong_on_any_rank)
                                  ? Diagnosis{Cause::Gradient, "The gradients differ."}
                                  : diagnose(evidence)};
  return evidence.expected;
}

void StepComparison::compare_weights(double factor) {
  std::vector<at::Tensor> held;
  for (const Outcome& outcome : outcomes_) {
    held.insert(held.end(), outcome.updated.begin(), outcome.updated.end());
  }
  distributed_->update(held);
  std::vector<std::vector<Piece>> pieces(size());
  all_or_none(comm_, "read its weights", [&] {
    for (std::size_t index = 0; index < size(); ++index) {
      for (const at::Tensor& copy : outcomes_[index].updated) {
        // A pipeline may have dropped the other stages' weights.
        if (before_[index].is_floating_point() && !copy.is_meta()) {
          pieces[index].push_back(step_model_->weight(index, copy));
        }
      }
    }
  });
  std::vector<at::Tensor> updated;
  all_or_none(comm_, "update one process's weights", [&] {
    updated = reference_->update(c10::fmap(outcomes_, [&](const Outcome& outcome) {
      return outcome.trusted.defined() ? outcome.trusted * factor : outcome.trusted;
    }));
  });
  for (std::size_t index = 0; index < size(); ++index) {
    if (!before_[index].is_floating_point()) {
      continue;
    }
    const at::Tensor expected = values_of(updated[index]);
    const Assembly all(comm_, pieces[index], expected);
    for (const Piece& piece : pieces[index]) {
      const View view = all.view_of(piece);
      if (!Tolerance(piece.dtype, arguments_.settings.tolerance)
               .admits_weight(view.values, expected, before_[index])) {
        findings_[{Of::Weight, index}] = {
            error_of(view.values, expected, norm_of(view.judged(expected - before_[index]))),
            diagnose_weight(index, view)};
      }
    }
  }
}

Diagnosis StepComparison::diagnose_weight(std::size_t index, const View& actual) const {
  if (outcomes_[index].is_wrong_on_any_rank) {
    return {Cause::Gradient, "Its gradient differs."};
  }
  if (is_norm_wrong_on_any_rank_) {
    return {Cause::Gradient, "Its gradient was clipped by a wrong norm."};
  }
  if (!std::isfinite(norm_of(actual.values))) {
    return {Cause::NotFinite, "The optimizer makes it not finite, as Adam does in float16."};
  }
  return {Cause::Update,
          "Its gradient is right, so compare the optimizers' parameters and settings, and look for "
          "an edit in the step."};
}

}  // namespace isograd::verification
