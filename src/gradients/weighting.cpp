#include "gradients/weighting.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "device/streams.h"
#include "gradients/sharded_gradient.h"

namespace isograd {
namespace {

using Claim = StepSummary::Claim;
using Total = StepSummary::Total;

bool is_zero(const at::Tensor& gradient) {
  if (!gradient.defined()) {
    return true;
  }
  if (const ShardedGradient* sharded = ShardedGradient::of(gradient)) {
    return sharded->is_clear();
  }
  const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
  return values.count_nonzero().item<std::int64_t>() == 0;
}

std::int64_t version_of(const at::Tensor& gradient) {
  const ShardedGradient* sharded = ShardedGradient::of(gradient);
  return sharded != nullptr ? sharded->clearings() : gradient._version();
}

}  // namespace

std::int64_t Divisor::samples(const StepSummary& summary) const {
  return summary.total(Total::Samples) + (summary.total(Total::Carried) > 0 ? carried_samples : 0);
}

double Divisor::of(const StepSummary& summary) const {
  if (summary.any(Claim::Counted)) {
    // A sum over no samples is zero already.
    return static_cast<double>(std::max<std::int64_t>(samples(summary), 1));
  }
  if (mean == Mean::None) {
    return 1;
  }
  if (mean == Mean::OverAllRanks || !summary.any(Claim::Running)) {
    return ranks;
  }
  return static_cast<double>(summary.ranks(Claim::Contributing).size());
}

bool Weighting::were_cleared(std::span<const at::Tensor> parameters) const {
  const auto gradient_of = [&](const Trace& trace) { return parameters[trace.parameter].grad(); };
  // One cleared gradient is enough: the optimizer may hold only some of the parameters. The first
  // test is the one that waits for no device.
  if (std::ranges::any_of(traces_, [&](const Trace& t) { return !gradient_of(t).defined(); }) ||
      std::ranges::any_of(traces_, [&](const Trace& t) {
        return (version_of(gradient_of(t)) != t.version || witness_ == t.parameter) &&
               is_zero(gradient_of(t));
      })) {
    return true;
  }
  // A device has no witness, so between steps all of its gradients are read.
  return !counted_ && !witness_ && divisor_.carried_samples > 0 && !traces_.empty() &&
         std::ranges::all_of(traces_, [&](const Trace& t) {
           return !gradient_of(t).is_cpu() && is_zero(gradient_of(t));
         });
}

bool Weighting::begin_pass(std::span<const at::Tensor> parameters) {
  const std::optional<std::int64_t> declared = std::exchange(declared_, std::nullopt);
  if ((declared || counted_) && were_cleared(parameters)) {
    reset();
  }
  const bool continues_step = declared && !counted_ && !uncounted_ && !traces_.empty();
  samples_ += declared.value_or(0);
  (declared ? counted_ : uncounted_) = true;
  if (!continues_step) {
    return false;
  }
  const c10::NoGradGuard no_grad;
  const double factor = static_cast<double>(divisor_.carried_samples) / divisor_.ranks;
  for (const Trace& trace : traces_) {
    const at::Tensor& gradient = parameters[trace.parameter].grad();
    if (factor == 0) {
      uncounted_ = uncounted_ || !is_zero(gradient);
    } else if (ShardedGradient* sharded = ShardedGradient::of(gradient)) {
      sharded->carry(divisor_.carried_samples);
    } else {
      gradient.mul_(factor);
    }
  }
  // Autograd may add to the scaled gradients on other streams.
  const auto on_accelerator = [](const at::Tensor& tensor) { return has_streams(tensor.device()); };
  if (const auto found = std::ranges::find_if(parameters, on_accelerator);
      found != parameters.end()) {
    synchronize(current_stream(found->device()), Safeguard::Gradients);
  }
  carrying_ = factor > 0;
  return carrying_;
}

void Weighting::vote(StepSummary& summary) const {
  if (counted_) {
    summary.claim(Claim::Counted);
  }
  if (uncounted_) {
    summary.claim(Claim::Uncounted);
  }
  if (counted_ || uncounted_) {
    summary.claim(Claim::Contributing);
  }
  summary.set(Total::Samples, samples_);
  summary.set(Total::Carried, carrying_ ? 1 : 0);
}

void Weighting::end_pass(std::span<const at::Tensor> parameters, const StepSummary* result) {
  const bool counted = counted_;
  if (result != nullptr) {
    const std::int64_t total = result->any(Claim::Counted) ? divisor_.samples(*result) : 0;
    reset();
    divisor_.carried_samples = total;
  }
  traces_.clear();
  witness_.reset();
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (const at::Tensor& gradient = parameters[index].grad(); gradient.defined()) {
      traces_.push_back({index, version_of(gradient)});
    }
  }
  // The last parameters are often the smallest, and the surest to be trained.
  for (auto trace = traces_.rbegin(); counted && !witness_ && trace != traces_.rend(); ++trace) {
    if (const at::Tensor& gradient = parameters[trace->parameter].grad();
        gradient.is_cpu() && !is_zero(gradient)) {
      witness_ = trace->parameter;
    }
  }
}

void Weighting::reset() {
  divisor_.carried_samples = 0;
  samples_ = 0;
  counted_ = false;
  uncounted_ = false;
  carrying_ = false;
  traces_.clear();
  witness_.reset();
}

}  // namespace isograd
