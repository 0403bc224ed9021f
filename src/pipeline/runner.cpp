#include "pipeline/runner.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/error.h>
#include <torch/csrc/autograd/autograd.h>

#include "base/text.h"
#include "device/errors.h"
#include "device/random.h"
#include "job/job.h"
#include "trace/span.h"

namespace isograd {
namespace {

/// Of the messages to `part`.
int tag_of(Action::Kind kind, int part) {
  return (2 * part) + (kind == Action::Kind::Forward ? 0 : 1);
}

}  // namespace

Runner::Outcome Runner::perform(const std::vector<Action>& actions) && {
  for (std::size_t index = 0; index < actions.size(); ++index) {
    const Action& action = actions[index];
    const Action its_backward{Action::Kind::Backward, action.part, action.microbatch};
    const Span span(
        Activity::Pipeline,
        (action.kind == Action::Kind::Forward ? "forward of part " : "backward of part ") +
            std::to_string(action.part),
        action.microbatch);
    action.kind == Action::Kind::Forward
        ? forward(action, index + 1 < actions.size() && actions[index + 1] == its_backward)
        : backward(action);
  }
  post_.flush();
  for (const auto& [loss, factor] : losses_) {
    outcome_.loss += loss.item<double>() * factor;
  }
  return std::move(outcome_);
}

template <typename Step>
void Runner::attempt(const Action& action, Step step) {
  try {
    if (!stopped_) {
      step();
    }
  } catch (const std::exception& error) {
    stopped_ = true;
    outcome_.failure =
        text("Stage ", layout_.stage, " (rank ", layout_.world->job().rank(), ") threw in the ",
             action.kind == Action::Kind::Forward ? "forward" : "backward", " of micro-batch ",
             action.microbatch, ": ", message_of(error));
  }
}

std::pair<std::int64_t, std::int64_t> Runner::rows_of(int microbatch) const {
  const std::int64_t size = settings_.rows / settings_.microbatches;
  const std::int64_t longer = settings_.rows % settings_.microbatches;
  return {(microbatch * size) + std::min<std::int64_t>(microbatch, longer),
          size + (microbatch < longer ? 1 : 0)};
}

Tensors Runner::microbatch_of(const Tensors& batch, int microbatch) const {
  const auto [first, size] = rows_of(microbatch);
  Tensors parts;
  for (const at::Tensor& tensor : batch) {
    at::Tensor part = tensor.defined() && tensor.dim() > 0 ? tensor.narrow(0, first, size) : tensor;
    // A version counter of its own, or an in-place change to one micro-batch would spoil all.
    if (part.defined() && !part.requires_grad() && part.has_storage()) {
      part = alias_of(part);
    }
    parts.push_back(part.defined() && !settings_.device.is_cpu() ? part.to(settings_.device)
                                                                 : part);
  }
  return parts;
}

std::pair<double, double> Runner::compute(const Action& action, Record& record, bool keep_inputs) {
  Tensors inputs = record.inputs;
  for (at::Tensor& input : inputs) {
    // The part may change its input in place, which autograd forbids for a leaf and its views.
    if (input.defined() && keep_inputs) {
      input = input.clone();
    } else if (input.defined() && input.requires_grad() && action.part > 0) {
      input = at::_unsafe_view(input, input.sizes());
    }
  }
  record.outputs = workload_.compute(action.part, inputs);
  if (!is_last(action.part) || !workload_.loss) {
    return {};
  }
  const auto [value, reported] =
      workload_.loss(record.outputs, microbatch_of(workload_.targets, action.microbatch));
  if (!value.defined() || value.numel() != 1 || !value.is_floating_point() ||
      reported.value_or(0) < 0) {
    throw UsageError("The loss must be a tensor of one float, and its count cannot be negative.");
  }
  record.outputs = {value};
  const auto count = static_cast<double>(reported.value_or(rows_of(action.microbatch).second));
  return {settings_.reduction == LossReduction::Sum && count > 0 ? 1 : count, count};
}

void Runner::forward(const Action& action, bool backward_is_next) {
  const int part = action.part;
  Record record;
  if (part > 0) {
    Message message = post_.receive(layout_.rank_of(part - 1), tag_of(action.kind, part));
    stopped_ = stopped_ || !message;
    record.inputs = std::move(message).value_or(Tensors());
  }
  const bool recomputes = settings_.weight && settings_.recompute && !backward_is_next;
  attempt(action, [&] {
    const c10::AutoGradMode grad_mode(settings_.weight.has_value());
    if (part == 0) {
      record.inputs = microbatch_of(workload_.inputs, action.microbatch);
    }
    if (recomputes) {
      record.random = random_state(settings_.device);
    }
    const auto [factor, count] = compute(action, record, recomputes);
    if (!is_last(part)) {
      Post::check(record.outputs);
    } else if (!workload_.loss) {
      outcome_.outputs.push_back(record.outputs);
    } else if (count > 0) {  // The mean of nothing is NaN.
      losses_.emplace_back(record.outputs.front().detach(), factor);
      outcome_.count += count;
      record.loss_weight = factor * settings_.weight.value_or(0);
    }
  });
  if (!is_last(part)) {
    post_.send(stopped_ ? Message() : record.outputs, layout_.rank_of(part + 1),
               tag_of(action.kind, part + 1));
  }
  if (recomputes) {
    record.outputs.clear();
  }
  if (settings_.weight) {
    records_[{part, action.microbatch}] = std::move(record);
  }
}

void Runner::backward(const Action& action) {
  const int part = action.part;
  Record record = std::move(records_.extract({part, action.microbatch}).mapped());
  Message gradients = Tensors();
  if (!is_last(part)) {
    gradients = post_.receive(layout_.rank_of(part + 1), tag_of(action.kind, part));
    stopped_ = stopped_ || !gradients;
  }
  Tensors passed;
  attempt(action, [&] {
    differentiate(action, record, *gradients);
    for (const at::Tensor& input : part > 0 ? record.inputs : Tensors()) {
      const bool has_one = input.defined() && input.grad().defined();
      passed.push_back(has_one ? contiguous_as(input.grad(), input.scalar_type()) : at::Tensor());
    }
  });
  if (part > 0) {
    post_.send(stopped_ ? Message() : passed, layout_.rank_of(part - 1),
               tag_of(action.kind, part - 1));
  }
}

void Runner::differentiate(const Action& action, Record& record, const Tensors& gradients) {
  // The second forward must leave no trace, such as in BatchNorm's statistics.
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
  const auto restore_buffers = c10::make_scope_exit([&] {
    for (const auto& [buffer, values] : buffers) {
      copy_values(buffer, values);
    }
  });
  if (!record.random.empty()) {
    for (const Holding& holding : holdings_.all()) {
      if (holding.is_buffer && holding.parts.contains(action.part) &&
          holding.tensor.has_storage()) {
        buffers.emplace_back(holding.tensor, contiguous_copy(holding.tensor));
      }
    }
    const auto restore_random = c10::make_scope_exit(
        [&, now = random_state(settings_.device)] { set_random_state(settings_.device, now); });
    set_random_state(settings_.device, record.random);
    const c10::AutoGradMode grad_mode(true);
    compute(action, record, /*keep_inputs=*/false);
  }

  Tensors roots;
  Tensors seeds;
  for (std::size_t index = 0; index < record.outputs.size(); ++index) {
    const at::Tensor& output = record.outputs[index];
    if (!output.defined() || !output.requires_grad()) {
      continue;
    }
    if (is_last(action.part) ? record.loss_weight != 0 : gradients.at(index).defined()) {
      roots.push_back(output);
      seeds.push_back(is_last(action.part) ? at::full_like(output, record.loss_weight)
                                           : gradients[index]);
    }
  }
  holdings_.before_backward(action.part, action.microbatch == settings_.microbatches - 1);
  if (!roots.empty()) {
    // The caller's autocast is for the forward passes.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    torch::autograd::backward(roots, seeds);
  }
}

}  // namespace isograd
