#include "gradients/flow.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <span>

#include "comm/sparse.h"
#include "trace/span.h"

namespace isograd {
namespace {

using Mark = StepSummary::Mark;

constexpr const char* kPurpose = "the reduction of gradients in backward()";

void average(const CallScope& scope, const at::Tensor& tensor, double divisor) {
  Operation operation = Operation::all_reduce(tensor, ReduceOp::Average);
  operation.divisor = divisor;
  scope.perform(operation);
}

bool needs_bucket(const StepSummary& result, std::size_t parameter) {
  return result.any(parameter, Mark::Used) && result.any(parameter, Mark::Dense);
}

}  // namespace

void count_ahead(Communicator& comm, StepSummary opening, Divisor divisor,
                 std::shared_ptr<double> result) {
  comm.start(kPurpose, [opening = std::move(opening), divisor,
                        result = std::move(result)](const CallScope& scope) {
    opening.count(scope);
    *result = divisor.of(opening);
  });
}

GradientFlow::GradientFlow(const std::vector<at::Tensor>& parameters, Communicator& comm,
                           const Options& options)
    : parameters_(parameters),
      comm_(comm),
      options_(options),
      store_(parameters, comm, options.storage),
      states_(parameters.size()),
      arrivals_(parameters.size()) {}

void GradientFlow::set_hook(BucketHook hook) {
  hook_ = std::move(hook);
  options_.overlap = false;
  for (PlanEntry& entry : entries_) {
    entry.regular = false;
  }
  apply_plan();
}

void GradientFlow::begin_pass(Pace pace) {
  if (clearing_due_) {
    clear_gradients();
  }
  pace_ = pace;
  store_.protect_held_gradients();
  arrivals_.begin_pass();
  missing_.clear();
  for (const Bucket& bucket : store_.buckets()) {
    missing_.push_back(bucket.plan().slots.size());
  }
}

void GradientFlow::open(StepSummary opening, Divisor divisor) {
  early_divisor_ = std::make_shared<double>(1);
  const auto on_cpu = [](const Bucket& bucket) { return bucket.plan().device.is_cpu(); };
  if (std::ranges::any_of(std::span(store_.buckets()).first(early_), on_cpu)) {
    count_ahead(comm_, std::move(opening), divisor, early_divisor_);
  }
}

bool GradientFlow::has_left(std::size_t parameter) const {
  return store_.bucket_of(parameter).value_or(sent_.size()) < sent_.size();
}

void GradientFlow::before_gradient(std::size_t parameter, const at::Tensor& gradient) {
  State& state = states_[parameter];
  at::Tensor& current = parameters_[parameter].mutable_grad();
  if (gradient.defined() && has_left(parameter) && !state.sent) {
    state.sent = std::exchange(current, at::Tensor());
  } else if (const auto bucket = store_.bucket_of(parameter);
             bucket && arrivals_.has_reached(parameter) && !has_left(parameter)) {
    // Another stream may be moving the first contribution in, and another thread may be about to
    // send the bucket.
    store_.acquire(*bucket);
    ++missing_[*bucket];
  }
  state.fresh = state.fresh || gradient.defined();
  state.had_gradient = current.defined();
}

void GradientFlow::after_gradient(std::size_t parameter) {
  const bool first = arrivals_.note(parameter);
  if (has_left(parameter)) {
    store_.note_stream(parameter);
    return;
  }
  if (!states_[parameter].had_gradient) {
    store_.note_created(parameter);
  }
  store_.note_arrival(parameter);
  if (const auto bucket = store_.bucket_of(parameter); bucket && --missing_[*bucket] == 0) {
    if (first) {
      store_.note_filled(*bucket);
    }
    if (pace_ == Pace::AsTheyFill) {
      send_ready_buckets();
    }
  }
}

void GradientFlow::include_all() {
  for (std::size_t parameter = 0; parameter < states_.size(); ++parameter) {
    states_[parameter].fresh = parameters_[parameter].grad().defined();
  }
}

void GradientFlow::clear_stale() {
  for (std::size_t parameter = 0; parameter < states_.size(); ++parameter) {
    if (!states_[parameter].fresh) {
      parameters_[parameter].mutable_grad().reset();
    }
  }
}

void GradientFlow::keep(std::size_t parameter) {
  if (store_.is_resident(parameter)) {
    states_[parameter].kept = parameters_[parameter].grad().clone();
  }
}

void GradientFlow::restore(std::size_t parameter) {
  if (const at::Tensor kept = std::exchange(states_[parameter].kept, {}); kept.defined()) {
    record_stream(kept);
    copy_values(store_.slot(parameter), kept);
  }
}

void GradientFlow::pack_early(std::size_t bucket) {
  store_.acquire(bucket);
  store_.pack(bucket, [](std::size_t) { return true; });
  for (const BucketPlan::Slot& slot : store_.buckets()[bucket].plan().slots) {
    if (!states_[slot.parameter].fresh) {
      keep(slot.parameter);
    }
  }
}

// The closing exchange runs after this call, and reports its failure.
void GradientFlow::send(Bucket& bucket) {
  if (bucket.plan().device.is_cpu()) {
    sent_.push_back(comm_.start(
        kPurpose, [flat = bucket.flat(), divisor = early_divisor_](const CallScope& scope) {
          average(scope, flat, *divisor);
        }));
  } else {
    // A launch cannot wait for the divisor, so `finish_early` corrects for an unusual one.
    sent_.push_back(comm_.start(Operation::all_reduce(bucket.flat(), ReduceOp::Average), kPurpose));
  }
}

void GradientFlow::send_ready_buckets() {
  while (is_open() && sent_.size() < early_ && missing_[sent_.size()] == 0) {
    const Span span(Activity::Bucket, "bucket", std::ssize(sent_));
    pack_early(sent_.size());
    send(store_.buckets()[sent_.size()]);
  }
}

void GradientFlow::flush() {
  std::ranges::fill(missing_, 0);
  send_ready_buckets();
}

void GradientFlow::flush_blanks() {
  while (sent_.size() < early_) {
    Bucket blank(store_.buckets()[sent_.size()].plan(), comm_);
    send(blank);
  }
}

void GradientFlow::flush_anything() {
  try {
    flush_blanks();
  } catch (const c10::OutOfMemoryError&) {
    // That may be why the pass threw.
    store_.acquire_all();
    while (sent_.size() < early_) {
      send(store_.buckets()[sent_.size()]);
    }
  }
}

void GradientFlow::vote(StepSummary& summary) const {
  for (std::size_t parameter = 0; parameter < states_.size(); ++parameter) {
    const State& state = states_[parameter];
    const at::Tensor& gradient = parameters_[parameter].grad();
    if (state.fresh && gradient.defined()) {
      summary.mark(parameter, Mark::Used);
    }
    if (state.sent || (gradient.defined() && !gradient.is_sparse())) {
      summary.mark(parameter, Mark::Dense);
    }
    if (state.sent) {
      summary.mark(parameter, Mark::Late);
    }
    if (arrivals_.is_irregular(parameter)) {
      summary.mark(parameter, Mark::Irregular);
    }
  }
}

void GradientFlow::complete(const StepSummary& result, double divisor) {
  std::vector<bool> due(states_.size());
  for (std::size_t parameter = 0; parameter < due.size(); ++parameter) {
    due[parameter] = needs_bucket(result, parameter);
  }
  store_.acquire_all();
  finish_early(result, divisor, due);
  update_plan(result);
  reduce_deferred(due, divisor);
  for (std::size_t parameter = 0; parameter < due.size(); ++parameter) {
    if (result.any(parameter, Mark::Used) && !result.any(parameter, Mark::Dense)) {
      reduce_sparse(parameter, divisor);
    }
  }
  store_.hand_over();
  end_step();
}

void GradientFlow::finish_early(const StepSummary& result, double divisor, std::vector<bool>& due) {
  const int ranks = comm_.info().size();
  for (std::size_t index = 0; index < sent_.size(); ++index) {
    Bucket& bucket = store_.buckets()[index];
    sent_[index]->wait();
    if (!bucket.plan().device.is_cpu() && divisor != ranks) {
      bucket.flat().mul_(ranks / divisor);
    }
    for (const auto& [parameter, offset, count] : bucket.plan().slots) {
      if (result.any(parameter, Mark::Late)) {
        add_late(parameter, divisor);
      }
    }
    store_.unpack(index, [&](std::size_t parameter) { return due[parameter]; });
    for (const auto& [parameter, offset, count] : bucket.plan().slots) {
      if (due[parameter]) {
        states_[parameter].kept.reset();
      }
      restore(parameter);
      due[parameter] = false;
    }
  }
}

void GradientFlow::add_late(std::size_t parameter, double divisor) {
  const at::Tensor late = at::zeros_like(store_.slot(parameter));
  if (const auto& sent = states_[parameter].sent) {
    copy_values(late, std::exchange(parameters_[parameter].mutable_grad(), *sent));
    store_.acquire(*store_.bucket_of(parameter));
  }
  comm_.run(kPurpose, [&](const CallScope& scope) { average(scope, late, divisor); });
  store_.slot(parameter).add_(late);
}

void GradientFlow::update_plan(const StepSummary& result) {
  bool changed = false;
  for (PlanEntry& entry : entries_) {
    if (entry.regular && result.any(entry.parameter, Mark::Irregular)) {
      entry.regular = false;
      changed = true;
    }
  }
  std::vector<std::size_t> newcomers;
  for (std::size_t parameter = 0; parameter < states_.size(); ++parameter) {
    if (needs_bucket(result, parameter) && !store_.bucket_of(parameter)) {
      newcomers.push_back(parameter);
    }
  }
  if (!newcomers.empty()) {
    arrivals_.sort(comm_, newcomers);
  }
  for (const std::size_t parameter : newcomers) {
    entries_.push_back({.parameter = parameter,
                        .count = parameters_[parameter].numel(),
                        .dtype = parameters_[parameter].scalar_type(),
                        .regular = options_.overlap && !result.any(parameter, Mark::Irregular),
                        .device = parameters_[parameter].device()});
  }
  if (changed || !newcomers.empty()) {
    apply_plan();
  }
}

void GradientFlow::apply_plan() {
  const Plan plan = make_plan(entries_, options_.bucket_bytes);
  store_.replan(plan);
  early_ = plan.early;
}

void GradientFlow::reduce_deferred(const std::vector<bool>& due, double divisor) {
  std::vector<Bucket>& buckets = store_.buckets();
  // A hook may count its calls, so it sees every bucket of a step.
  const bool send_all = hook_ && std::ranges::find(due, true) != due.end();
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    const auto& slots = buckets[index].plan().slots;
    if (!send_all &&
        std::ranges::none_of(slots, [&](const auto& slot) { return due[slot.parameter]; })) {
      continue;
    }
    const Span span(Activity::Bucket, "bucket", static_cast<std::int64_t>(index));
    const auto is_due = [&](std::size_t parameter) { return due[parameter]; };
    for (const BucketPlan::Slot& slot : slots) {
      if (!due[slot.parameter]) {
        keep(slot.parameter);
      }
    }
    store_.pack(index, is_due);
    if (hook_) {
      hook_(index, buckets.size(), buckets[index], parameters_);
    } else if (comm_.info().size() > 1 || divisor != 1) {
      comm_.run(kPurpose,
                [&](const CallScope& scope) { average(scope, buckets[index].flat(), divisor); });
    }
    store_.unpack(index, is_due);
    for (const BucketPlan::Slot& slot : slots) {
      restore(slot.parameter);
    }
  }
}

void GradientFlow::reduce_sparse(std::size_t parameter, double divisor) {
  const at::Tensor& tensor = parameters_[parameter];
  at::Tensor& gradient = tensor.mutable_grad();
  const at::Tensor own = gradient.defined()
                             ? gradient
                             : at::empty(tensor.sizes(), tensor.options().layout(at::kSparse));
  comm_.run(kPurpose,
            [&](const CallScope& scope) { gradient = all_reduce_sparse(scope, own, divisor); });
}

void GradientFlow::clear_gradients() {
  for (at::Tensor& parameter : parameters_) {
    parameter.mutable_grad().reset();
  }
  clearing_due_ = false;
}

void GradientFlow::abort(Clearing clearing) {
  clearing_due_ = true;
  if (clearing == Clearing::Now) {
    clear_gradients();
  }
  for (std::size_t bucket = 0; bucket < sent_.size(); ++bucket) {
    store_.buckets()[bucket].abandon();
  }
  end_step();
}

void GradientFlow::end_step() {
  std::ranges::fill(states_, State());
  arrivals_.end_step();
  sent_.clear();
  early_divisor_.reset();
}

}  // namespace isograd
