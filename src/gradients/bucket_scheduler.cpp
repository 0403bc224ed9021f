#include "gradients/bucket_scheduler.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <span>

#include "trace/span.h"

namespace isograd {
namespace {

using Peers = ReductionStrategy::Peers;

void name_modules(Span& span, const BucketState& state, std::size_t bucket) {
  if (const auto& slots = state.plan.buckets[bucket].slots; span.is_recorded() && !slots.empty()) {
    const auto [first, last] = std::ranges::minmax(slots, {}, &BucketPlan::Slot::parameter);
    span.set_module(modules_between(state.names[first.parameter], state.names[last.parameter]));
  }
}

std::vector<PlanEntry> plan_entries_of(const BucketState& state) {
  std::vector<PlanEntry> entries;
  for (const at::Tensor& parameter : state.parameters) {
    const bool sharded = state.gradients[entries.size()].shards.has_value();
    // Sharded buckets are early even without overlap, because sending them frees their gradients.
    entries.push_back({.parameter = entries.size(),
                       .count = parameter.numel(),
                       .dtype = state.bucket_dtype(entries.size()),
                       .regular = sharded || (state.overlap && !state.hook),
                       .device = parameter.device(),
                       .sharded = sharded,
                       .alone = state.may_adopt(entries.size())});
  }
  return entries;
}

}  // namespace

BucketScheduler::BucketScheduler(BucketState state, std::int64_t bucket_bytes,
                                 const std::vector<bool>& expected)
    : state_(std::move(state)),
      bucket_bytes_(bucket_bytes),
      planner_(plan_entries_of(state_), bucket_bytes),
      pool_(std::in_place, state_, bucket_bytes),
      strategies_{make_all_reduce(state_), make_reduce_scatter(state_)},
      awaited_(state_.parameters.size()),
      positions_(state_.parameters.size()) {
  for (const at::Tensor& parameter : state_.parameters) {
    if (has_streams(parameter.device())) {
      state_.streams.emplace(parameter.device());
    }
  }
  // Sharding must save memory in the first step too, before any order has been observed.
  for (std::size_t parameter = 0; parameter < state_.parameters.size(); ++parameter) {
    if (state_.gradients[parameter].shards && expected[parameter]) {
      planner_.guess(parameter);
    }
  }
  apply_plan();
}

void BucketScheduler::update_plan(const StepSummary& summary) {
  using Usage = BucketPlanner::Usage;
  const auto usage = [&](std::size_t parameter) {
    return !summary.needs_bucket(parameter)                  ? Usage::Unused
           : summary.any(parameter, GradientFlag::Irregular) ? Usage::Irregular
                                                             : Usage::Regular;
  };
  // A bucket can be reduced when the last rank has filled it.
  const auto latest_positions = [&] {
    const at::Tensor latest = at::tensor(positions_);
    state_.comm->run(Operation::all_reduce(latest, ReduceOp::Max),
                     "the ordering of gradients in backward()");
    const auto* first = latest.const_data_ptr<std::int32_t>();
    return std::vector<std::int32_t>(first, first + latest.numel());
  };
  if (planner_.observe(usage, latest_positions)) {
    apply_plan();
  }
}

void BucketScheduler::apply_plan() {
  state_.plan = planner_.plan();
  // Sending the last bucket early frees nothing that backward still needs. In the commit it takes
  // no other thread, and if it is the only one, no call for its divisor either.
  if (!state_.overlap && state_.plan.early > 0) {
    --state_.plan.early;
  }
  for (const auto& each : strategies_) {
    each->on_new_plan();
  }
  for (std::size_t bucket = 0; bucket < state_.plan.buckets.size(); ++bucket) {
    const std::vector<BucketPlan::Slot>& slots = state_.plan.buckets[bucket].slots;
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      state_.gradients[slots[slot].parameter].bucket = bucket;
      state_.gradients[slots[slot].parameter].slot = slot;
    }
  }
}

void BucketScheduler::set_hook(BucketHook hook) {
  state_.hook = std::move(hook);
  planner_.plan_for_hook();
  pool_.emplace(state_, bucket_bytes_);
  apply_plan();
}

ReductionStrategy& BucketScheduler::strategy_of_parameter(std::size_t parameter) const {
  return *strategies_[state_.gradients[parameter].shards ? 1 : 0];
}

ReductionStrategy& BucketScheduler::strategy_of_bucket(std::size_t bucket) const {
  return *strategies_[state_.plan.buckets[bucket].sharded ? 1 : 0];
}

bool BucketScheduler::ignores(std::size_t parameter) const {
  return is_outdated_ && !state_.gradients[parameter].shards;
}

void BucketScheduler::adopt_gradients() {
  for (std::size_t parameter = 0; parameter < state_.parameters.size(); ++parameter) {
    if (state_.parameters[parameter].grad().defined()) {
      strategy_of_parameter(parameter).adopt(parameter);
      state_.gradients[parameter].is_fresh = true;
    }
  }
}

void BucketScheduler::clear_stale_gradients() {
  for (std::size_t parameter = 0; parameter < state_.parameters.size(); ++parameter) {
    if (!state_.gradients[parameter].is_fresh) {
      state_.parameters[parameter].mutable_grad().reset();
    }
  }
}

void BucketScheduler::begin_pass(SendTiming timing) {
  if (must_clear_) {
    clear_gradients();
  }
  timing_ = timing;
  reached_ = 0;
  missing_.assign(state_.plan.buckets.size(), 0);
  for (std::size_t parameter = 0; parameter < state_.parameters.size(); ++parameter) {
    BucketState::Gradient& gradient = state_.gradients[parameter];
    gradient.arrivals = 0;
    awaited_[parameter] = gradient.bucket && state_.parameters[parameter].requires_grad();
    if (awaited_[parameter]) {
      ++missing_[*gradient.bucket];
    }
  }
  for (const auto& each : strategies_) {
    each->begin_pass();
  }
  pool_->open();
}

void BucketScheduler::begin_sync(StepSummary summary, Divisor divisor) {
  state_.early_divisor = std::make_shared<double>(1);
  state_.early_shard_divisor = state_.hybrid ? std::make_shared<double>(1) : state_.early_divisor;
  // A device's all-reduce needs its divisor only in the commit.
  const auto needs_divisor = [](const BucketPlan& bucket) {
    return bucket.sharded || bucket.device.is_cpu();
  };
  if (std::ranges::none_of(std::span(state_.plan.buckets).first(state_.plan.early),
                           needs_divisor)) {
    return;
  }
  const auto shared = std::make_shared<StepSummary>(std::move(summary));
  state_.early_divisor_call = state_.comm->start(
      kGradientReduction, [shared, divisor, result = state_.early_divisor](const CallScope& scope) {
        shared->all_reduce(scope);
        *result = divisor.of(*shared);
      });
  if (state_.hybrid) {
    state_.early_divisor_call = state_.hybrid->shards->start(
        kGradientReduction,
        [shared, divisor, sum = state_.early_divisor_call, result = state_.early_shard_divisor,
         groups = state_.hybrid->copies->info().size()](const CallScope&) {
          sum->wait();
          *result = divisor.of(*shared) / groups;
        });
  }
}

void BucketScheduler::before_gradient(std::size_t parameter, const at::Tensor& gradient) {
  if (ignores(parameter)) {
    return;
  }
  BucketState::Gradient& own = state_.gradients[parameter];
  // Another of autograd's threads must not send the bucket while this one adds to it.
  if (own.bucket && !awaited_[parameter] && !state_.was_sent(parameter)) {
    awaited_[parameter] = true;
    ++missing_[*own.bucket];
  }
  strategy_of_parameter(parameter).before_gradient(parameter, gradient);
  own.is_fresh |= gradient.defined();
}

void BucketScheduler::after_gradient(std::size_t parameter) {
  if (ignores(parameter)) {
    return;
  }
  BucketState::Gradient& own = state_.gradients[parameter];
  if (++own.arrivals == 1) {
    positions_[parameter] = reached_++;
  }
  strategy_of_parameter(parameter).after_gradient(parameter);
  if (!awaited_[parameter] || state_.was_sent(parameter)) {
    return;
  }
  awaited_[parameter] = false;
  if (--missing_[*own.bucket] == 0 && own.arrivals == 1) {
    strategy_of_bucket(*own.bucket).on_bucket_full(*own.bucket);
  }
  while (timing_ == SendTiming::WhenFull && state_.sent < ready()) {
    send_next(Peers::Unknown);
  }
}

std::size_t BucketScheduler::ready() const {
  std::size_t end = state_.sent;
  while (state_.early_divisor && !is_outdated_ && end < state_.plan.early && missing_[end] == 0) {
    ++end;
  }
  return end;
}

void BucketScheduler::send_next(Peers peers) {
  ReductionStrategy& sender = strategy_of_bucket(state_.sent);
  {
    Span span(Activity::Bucket, "bucket", static_cast<std::int64_t>(state_.sent));
    name_modules(span, state_, state_.sent);
    is_outdated_ ? sender.send_zeros(state_.sent) : sender.send(state_.sent, peers);
  }
  ++state_.sent;
  sender.limit_in_flight(peers);
}

void BucketScheduler::flush(std::size_t end) {
  end = std::min(end, state_.plan.early);
  try {
    while (state_.sent < end) {
      send_next(Peers::Sending);
    }
  } catch (const c10::Error&) {
    // Memory is short, and the step will be aborted. But the other ranks wait for these buckets.
    for (; state_.sent < end; ++state_.sent) {
      strategy_of_bucket(state_.sent).send_anything(state_.sent);
    }
    throw;
  }
}

void BucketScheduler::send_anything() {
  for (; state_.sent < state_.plan.early; ++state_.sent) {
    strategy_of_bucket(state_.sent).send_anything(state_.sent);
  }
}

void BucketScheduler::summarize(StepSummary& summary) const {
  for (std::size_t parameter = 0; parameter < state_.parameters.size(); ++parameter) {
    strategy_of_parameter(parameter).summarize(parameter, summary);
    // A pass that reached no parameter, as on a rank that has joined, says nothing about the usual.
    summary.set(parameter, GradientFlag::Irregular,
                reached_ > 0 && state_.gradients[parameter].arrivals != 1);
  }
}

void BucketScheduler::commit(const StepSummary& summary, double divisor) {
  std::vector<bool> due(state_.parameters.size());
  for (std::size_t parameter = 0; parameter < due.size(); ++parameter) {
    due[parameter] = summary.needs_bucket(parameter) && !state_.was_sent(parameter);
  }
  if (state_.early_divisor) {
    // The summary's all-reduce came after every task that uses it.
    *state_.early_divisor = divisor;
  }
  for (const auto& each : strategies_) {
    each->begin_commit();
  }
  for (std::size_t bucket = 0; bucket < state_.sent; ++bucket) {
    strategy_of_bucket(bucket).finish_early(bucket, summary, divisor);
  }
  state_.sent = 0;

  update_plan(summary);
  // A hook may count its calls, so it sees every bucket of a step.
  const bool all_are_due = state_.hook && std::ranges::find(due, true) != due.end();
  const auto is_due = [&](const BucketPlan::Slot& slot) {
    return all_are_due || due[slot.parameter];
  };
  for (std::size_t bucket = 0; bucket < state_.plan.buckets.size(); ++bucket) {
    if (std::ranges::any_of(state_.plan.buckets[bucket].slots, is_due)) {
      Span span(Activity::Bucket, "bucket", static_cast<std::int64_t>(bucket));
      name_modules(span, state_, bucket);
      strategy_of_bucket(bucket).reduce(bucket, due, divisor);
    }
  }
  if (state_.streams) {
    state_.streams->join();
  }
  for (const auto& each : strategies_) {
    each->end_commit(summary, divisor);
  }
  if (state_.streams) {
    state_.streams->narrow();
  }
  end_step();
}

void BucketScheduler::abort(Clearing clearing) {
  must_clear_ = true;
  if (clearing == Clearing::Now) {
    clear_gradients();
  }
  for (const auto& each : strategies_) {
    each->abort();
  }
  end_step();
}

void BucketScheduler::clear_gradients() {
  for (at::Tensor& parameter : state_.parameters) {
    parameter.mutable_grad().reset();
  }
  must_clear_ = false;
}

void BucketScheduler::end_step() {
  end_pass();
  for (BucketState::Gradient& gradient : state_.gradients) {
    gradient.is_fresh = false;
  }
  std::ranges::fill(positions_, 0);
  reached_ = 0;
  state_.sent = 0;
  state_.early_divisor.reset();
  state_.early_shard_divisor.reset();
  state_.early_divisor_call.reset();
}

}  // namespace isograd
