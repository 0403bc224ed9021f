#include "gradients/weighting.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "device/streams.h"
#include "gradients/gradient_accessor.h"
#include "gradients/sharded_gradient.h"

namespace isograd {

std::int64_t Divisor::samples(const StepSummary& summary) const {
  return summary.total(StepTotal::Samples) +
         (summary.total(StepTotal::Carried) > 0 ? carried_samples : 0);
}

double Divisor::of(const StepSummary& summary) const {
  if (summary.any(RankFlag::Counted)) {
    // A sum over no samples is zero already.
    return static_cast<double>(std::max<std::int64_t>(samples(summary), 1));
  }
  if (mean == Mean::None) {
    return 1;
  }
  if (mean == Mean::OverAllRanks || !summary.any(RankFlag::Running)) {
    return ranks;
  }
  // No rank contributes to a step that is ended a second time, and its early buckets are zeros.
  return static_cast<double>(
      std::max<std::size_t>(summary.ranks(RankFlag::Contributing).size(), 1));
}

bool Weighting::were_cleared(std::span<const at::Tensor> parameters) const {
  const auto is_gone = [&](const SeenGradient& seen) {
    return !parameters[seen.parameter].grad().defined();
  };
  const auto was_zeroed = [&](const SeenGradient& seen) {
    const GradientAccessor gradient(parameters[seen.parameter]);
    return (gradient.version() != seen.version || nonzero_ == seen.parameter) && gradient.is_zero();
  };
  // One cleared gradient is enough: the optimizer may hold only some of the parameters. The first
  // test is the one that waits for no device.
  if (std::ranges::any_of(seen_, is_gone) || std::ranges::any_of(seen_, was_zeroed)) {
    return true;
  }
  // `nonzero_` is never on a device. There, clearing through `.data` shows only in the values, so
  // all of them are read, but only between steps.
  return !counted_ && !nonzero_ && divisor_.carried_samples > 0 && !seen_.empty() &&
         std::ranges::all_of(seen_, [&](const SeenGradient& seen) {
           const at::Tensor& parameter = parameters[seen.parameter];
           return !parameter.is_cpu() && GradientAccessor(parameter).is_zero();
         });
}

bool Weighting::begin_pass(std::span<const at::Tensor> parameters) {
  const std::optional<std::int64_t> declared = std::exchange(declared_, std::nullopt);
  if ((declared || counted_) && were_cleared(parameters)) {
    reset();
  }
  const bool continues_step = declared && !counted_ && !uncounted_ && !seen_.empty();
  samples_ += declared.value_or(0);
  (declared ? counted_ : uncounted_) = true;
  if (!continues_step) {
    return false;
  }
  const c10::NoGradGuard no_grad;
  const double factor = static_cast<double>(divisor_.carried_samples) / divisor_.ranks;
  for (const SeenGradient& seen : seen_) {
    const at::Tensor& gradient = parameters[seen.parameter].grad();
    if (factor == 0) {
      // A sharded gradient shows only whether it was cleared, and not whether it is zero.
      const bool is_empty_sum = commit_was_counted_ && ShardedGradient::of(gradient) != nullptr;
      uncounted_ =
          uncounted_ || !(is_empty_sum || GradientAccessor(parameters[seen.parameter]).is_zero());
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

void Weighting::summarize(StepSummary& summary) const {
  summary.set(RankFlag::Counted, counted_);
  summary.set(RankFlag::Uncounted, uncounted_);
  summary.set(RankFlag::Contributing, counted_ || uncounted_);
  summary.set(StepTotal::Samples, samples_);
  summary.set(StepTotal::Carried, carrying_ ? 1 : 0);
}

void Weighting::end_pass(std::span<const at::Tensor> parameters, const StepSummary* result) {
  const bool counted = counted_;
  if (result != nullptr) {
    const std::int64_t total = result->any(RankFlag::Counted) ? divisor_.samples(*result) : 0;
    reset();
    divisor_.carried_samples = total;
    commit_was_counted_ = result->any(RankFlag::Counted);
  }
  seen_.clear();
  nonzero_.reset();
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (const GradientAccessor gradient(parameters[index]); gradient.exists()) {
      seen_.push_back({index, gradient.version()});
    }
  }
  // The last parameters are often the smallest, and the surest to be trained.
  for (auto seen = seen_.rbegin(); counted && !nonzero_ && seen != seen_.rend(); ++seen) {
    if (const at::Tensor& parameter = parameters[seen->parameter];
        parameter.is_cpu() && !GradientAccessor(parameter).is_zero()) {
      nonzero_ = seen->parameter;
    }
  }
}

void Weighting::reset() {
  divisor_.carried_samples = 0;
  samples_ = 0;
  counted_ = false;
  uncounted_ = false;
  carrying_ = false;
  commit_was_counted_ = false;
  seen_.clear();
  nonzero_.reset();
}

}  // namespace isograd
