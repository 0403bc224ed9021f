#include "pipeline/schedule_runner.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/full_like.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/error.h>
#include <torch/csrc/autograd/autograd.h>

#include "base/text.h"
#include "compat/autocast.h"
#include "device/errors.h"
#include "device/random.h"
#include "device/tensors.h"
#include "job/job.h"
#include "pipeline/stage_shards.h"
#include "tensor_parallel/tensor_group.h"
#include "trace/span.h"

namespace isograd {
namespace {

/// The tag of the activations, or of the gradients, that are sent to `virtual_stage`.
int tag_of(ActionType type, int virtual_stage) {
  return (2 * virtual_stage) + (type == ActionType::Forward ? 0 : 1);
}

/// Empty if the virtual stage has no tensor of its own.
std::string modules_of(int virtual_stage, const std::vector<StageTensor>& tensors) {
  std::vector<const std::string*> names;
  for (const StageTensor& used : tensors) {
    if (!used.is_buffer && used.is_first_user && used.virtual_stages.contains(virtual_stage)) {
      names.push_back(&used.names.front());
    }
  }
  return names.empty() ? "" : modules_between(*names.front(), *names.back());
}

}  // namespace

ScheduleResult ScheduleRunner::perform(const std::vector<Action>& actions,
                                       std::span<const PlannedReceive> receives) && {
  receives_ = receives;
  for (std::size_t index = 0; index < actions.size(); ++index) {
    last_backward_ = actions[index].microbatch < settings_.microbatches ? index : last_backward_;
  }
  const auto release = c10::make_scope_exit([&] {
    if (settings_.shards != nullptr) {
      settings_.shards->release_kept();
    }
  });
  if (settings_.tensor_group != nullptr) {
    settings_.tensor_group->begin_in_pipeline();
  }
  if (settings_.shards != nullptr) {
    attempt(nullptr, [&] { settings_.shards->gather_kept(); });
    serve_replicas(nullptr);
  }
  for (std::size_t index = 0; index < actions.size(); ++index) {
    action_index_ = index;
    const Action& action = actions[index];
    const Action its_backward{ActionType::Backward, action.virtual_stage, action.microbatch};
    Span span(Activity::Pipeline,
              (action.type == ActionType::Forward ? "forward of part " : "backward of part ") +
                  std::to_string(action.virtual_stage),
              action.microbatch);
    if (span.is_recorded()) {
      span.set_module(modules_of(action.virtual_stage, tensors_));
    }
    const bool reduces = settings_.shards != nullptr && action.type == ActionType::Backward;
    if (reduces) {
      settings_.shards->begin_backward(index == last_backward_);
    }
    if (action.microbatch >= settings_.microbatches) {
      serve_replicas(&action);  // Only other replicas have this micro-batch.
    } else if (action.type == ActionType::Forward) {
      forward(action, index + 1 < actions.size() && actions[index + 1] == its_backward);
    } else {
      backward(action);
    }
    start_due_receives();
    if (reduces) {
      settings_.shards->end_backward();
    }
  }
  if (settings_.tensor_group != nullptr) {
    settings_.tensor_group->end_in_pipeline();
  }
  p2p_.flush();
  for (const auto& [loss, factor] : losses_) {
    result_.loss += loss.item<double>() * factor;
  }
  return std::move(result_);
}

template <typename Body>
void ScheduleRunner::attempt(const Action* action, Body body) {
  try {
    if (!stopped_) {
      body();
    }
  } catch (const std::exception& error) {
    if (stop()) {
      return;
    }
    const std::string place =
        action == nullptr ? "gathering of its weights"
                          : text(action->type == ActionType::Forward ? "forward" : "backward",
                                 " of micro-batch ", action->microbatch);
    result_.failure =
        LocalFailure{text("Stage ", topology_.stage, " (rank ", topology_.world->job().rank(),
                          ") threw in the ", place, ": ", message_of(error))};
  }
}

bool ScheduleRunner::stop() {
  stopped_ = true;
  return settings_.tensor_group != nullptr && settings_.tensor_group->stop_in_pipeline();
}

void ScheduleRunner::serve_replicas(const Action* action) {
  using After = StageShards::After;
  if (settings_.shards == nullptr) {
    return;
  }
  if (const std::exception_ptr failure =
          settings_.shards->serve(action != nullptr ? After::Action : After::GatheringKept)) {
    attempt(action, [&] { std::rethrow_exception(failure); });
  }
}

std::pair<std::int64_t, std::int64_t> ScheduleRunner::rows_of(int microbatch) const {
  const std::int64_t size = settings_.rows / settings_.microbatches;
  const std::int64_t longer = settings_.rows % settings_.microbatches;
  return {(microbatch * size) + std::min<std::int64_t>(microbatch, longer),
          size + (microbatch < longer ? 1 : 0)};
}

Tensors ScheduleRunner::microbatch_of(const Pipeline::Batch& batch, int microbatch) const {
  const auto [first, size] = rows_of(microbatch);
  Tensors parts;
  for (std::size_t index = 0; index < batch.size(); ++index) {
    at::Tensor part = batch[index];
    if (is_split(batch, index)) {
      part = part.narrow(0, first, size);
      // Views share a version counter, so an in-place change to one micro-batch would invalidate
      // what autograd has saved of the others. An alias has its own counter.
      if (!part.requires_grad() && part.has_storage()) {
        part = alias_of(part);
      }
    } else if (part.defined()) {
      // The next micro-batch must not see what this one changes in place.
      part = part.clone();
    }
    parts.push_back(part.defined() && !settings_.device.is_cpu() ? part.to(settings_.device)
                                                                 : part);
  }
  return parts;
}

void ScheduleRunner::start_next_receive() {
  const Action& action = receives_.front().action;
  p2p_.start_receive(topology_.rank_of(sender_of(action)),
                     tag_of(action.type, action.virtual_stage));
  receives_ = receives_.subspan(1);
}

void ScheduleRunner::start_due_receives() {
  while (!receives_.empty() && receives_.front().before <= action_index_) {
    start_next_receive();
  }
}

Tensors ScheduleRunner::receive(const Action& action) {
  const int tag = tag_of(action.type, action.virtual_stage);
  while (!receives_.empty() && !p2p_.has_started_receive(tag)) {
    start_next_receive();
  }
  StageP2P::Received received = p2p_.receive(topology_.rank_of(sender_of(action)), tag);
  if (received.failure) {
    attempt(&action, [&] { std::rethrow_exception(received.failure); });
  }
  if (!received.message) {
    stop();
  }
  return stopped_ ? Tensors() : std::move(*received.message);
}

void ScheduleRunner::send(const Action& action, const Tensors& tensors, int receiver) {
  const int to = topology_.rank_of(receiver);
  StageMessage message;
  attempt(&action, [&] { message = p2p_.prepare(tensors, to); });
  start_due_receives();
  p2p_.send(std::move(message), to, tag_of(action.type, receiver));
}

std::pair<double, double> ScheduleRunner::compute(const Action& action, SavedForward& saved,
                                                  bool keep_inputs) {
  Tensors inputs = saved.inputs;
  for (at::Tensor& input : inputs) {
    // A layer may change its input in place, which autograd forbids for a leaf and its views.
    // `_unsafe_view` avoids a copy, and autograd does not count its result as a view.
    if (input.defined() && keep_inputs) {
      input = input.clone();
    } else if (input.defined() && input.requires_grad() && action.virtual_stage > 0) {
      input = at::_unsafe_view(input, input.sizes());
    }
  }
  saved.outputs = workload_.compute(action.virtual_stage, inputs);
  if (!is_last(action.virtual_stage) || !workload_.loss) {
    return {};
  }
  const auto [value, reported] =
      workload_.loss(saved.outputs, microbatch_of(workload_.targets, action.microbatch));
  if (!value.defined() || value.numel() != 1 || !value.is_floating_point() ||
      reported.value_or(0) < 0) {
    throw UsageError("The loss must be a tensor of one float, and its count cannot be negative.");
  }
  saved.outputs = {value};
  const auto count = static_cast<double>(reported.value_or(rows_of(action.microbatch).second));
  return {settings_.reduction == LossReduction::Sum && count > 0 ? 1 : count, count};
}

void ScheduleRunner::forward(const Action& action, bool backward_is_next) {
  const int virtual_stage = action.virtual_stage;
  SavedForward saved;
  if (virtual_stage > 0) {
    saved.inputs = receive(action);
  }
  const bool recomputes = settings_.weight && settings_.recompute && !backward_is_next;
  attempt(&action, [&] {
    const c10::AutoGradMode grad_mode(settings_.weight.has_value());
    if (virtual_stage == 0) {
      saved.inputs = microbatch_of(workload_.inputs, action.microbatch);
    }
    if (recomputes) {
      saved.random = random_state(settings_.device);
    }
    const auto [factor, count] = compute(action, saved, recomputes);
    if (!is_last(virtual_stage)) {
      return;
    }
    if (!workload_.loss) {
      result_.outputs.push_back(saved.outputs);
    } else if (count > 0) {  // The mean of nothing is NaN.
      losses_.emplace_back(saved.outputs.front().detach(), factor);
      result_.count += count;
      saved.loss_weight = factor * settings_.weight.value_or(0);
    }
  });
  serve_replicas(&action);
  if (!is_last(virtual_stage)) {
    send(action, saved.outputs, virtual_stage + 1);
  }
  if (recomputes) {
    saved.outputs.clear();
  }
  if (settings_.weight) {
    saved_[{virtual_stage, action.microbatch}] = std::move(saved);
  }
}

void ScheduleRunner::backward(const Action& action) {
  const int virtual_stage = action.virtual_stage;
  SavedForward saved = std::move(saved_.extract({virtual_stage, action.microbatch}).mapped());
  const Tensors gradients = is_last(virtual_stage) ? Tensors() : receive(action);
  Tensors passed;
  attempt(&action, [&] {
    differentiate(action, saved, gradients);
    for (const at::Tensor& input : virtual_stage > 0 ? saved.inputs : Tensors()) {
      const bool has_one = input.defined() && input.grad().defined();
      passed.push_back(has_one ? contiguous_as(input.grad(), input.scalar_type()) : at::Tensor());
    }
  });
  serve_replicas(&action);
  if (virtual_stage > 0) {
    send(action, passed, virtual_stage - 1);
  }
}

void ScheduleRunner::differentiate(const Action& action, SavedForward& saved,
                                   const Tensors& gradients) {
  // Recomputation must not update buffers, such as BatchNorm's statistics, a second time.
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
  const auto restore_buffers = c10::make_scope_exit([&] {
    for (const auto& [buffer, values] : buffers) {
      copy_values(buffer, values);
    }
  });
  if (!saved.random.empty()) {
    for (const StageTensor& used : tensors_) {
      if (used.is_buffer && used.virtual_stages.contains(action.virtual_stage) &&
          used.tensor.has_storage()) {
        buffers.emplace_back(used.tensor, contiguous_copy(used.tensor));
      }
    }
    const auto restore_random = c10::make_scope_exit(
        [&, now = random_state(settings_.device)] { set_random_state(settings_.device, now); });
    set_random_state(settings_.device, saved.random);
    const c10::AutoGradMode grad_mode(true);
    compute(action, saved, /*keep_inputs=*/false);
  }

  Tensors roots;
  Tensors seeds;
  for (std::size_t index = 0; index < saved.outputs.size(); ++index) {
    const at::Tensor& output = saved.outputs[index];
    if (!output.defined() || !output.requires_grad()) {
      continue;
    }
    if (is_last(action.virtual_stage) ? saved.loss_weight != 0 : gradients.at(index).defined()) {
      roots.push_back(output);
      seeds.push_back(is_last(action.virtual_stage) ? at::full_like(output, saved.loss_weight)
                                                    : gradients[index]);
    }
  }
  if (action.microbatch == settings_.microbatches - 1) {
    reducers_.before_last_backward(action.virtual_stage);
  }
  if (!roots.empty()) {
    // The caller's autocast is for the forward passes.
    const AutocastOffGuard no_autocast;
    torch::autograd::backward(roots, seeds);
  }
}

}  // namespace isograd
