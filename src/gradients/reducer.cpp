#include "gradients/reducer.h"

#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/autograd_threads.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

using Claim = StepSummary::Claim;

constexpr const char* kClosing = "the exchange at the end of backward()";

/// Thrown by all ranks at the same point, so that they stay in step.
class RefusedStep : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// For a rank that can no longer keep in step with the others.
void give_up(Job& job, const char* action, const std::exception& cause) noexcept {
  job.give_up(Fault::Peer, text("Rank ", job.rank(), " failed ", action, ": ", cause.what()));
}

bool trainable(const std::vector<at::Tensor>& parameters) {
  return std::ranges::any_of(parameters, &at::Tensor::requires_grad);
}

std::vector<int> in_the_job(const GroupInfo& info, std::vector<int> ranks) {
  for (int& rank : ranks) {
    rank = info.members[rank];
  }
  return ranks;
}

std::string names_of(const GroupInfo& info, const std::vector<int>& ranks) {
  return rank_list(in_the_job(info, ranks));
}

}  // namespace

void Reducer::end_join(bool ran_to_the_end) {
  const std::scoped_lock lock(mutex_);
  connect();
  const at::Tensor root = at::full({}, ran_to_the_end ? comm_->info().rank : 0, at::kInt);
  comm_->run(Operation::all_reduce(root, ReduceOp::Max), "the end of join");
  broadcast(snapshot_.parameters(), root.item<int>());
  if (options_.broadcast_buffers) {
    broadcast(model_->tensors().buffers, root.item<int>());
  }
  if (!ran_to_the_end) {
    drop_step();
  }
}

void Reducer::count_samples(std::int64_t count) {
  check_not_retired();
  if (count < 0) {
    throw UsageError(text("count_samples got ", count, ", but a count cannot be negative."));
  }
  if (bucket_hook_) {
    throw UsageError(
        "count_samples cannot be used with a communication hook, which divides for itself.");
  }
  counts_samples_ = true;
  weighting_.declare(count);
}

void Reducer::set_bucket_hook(BucketHook hook) {
  if (options_.sharding) {
    throw UsageError("A communication hook cannot be used with sharded gradients.");
  }
  if (bucket_hook_ || counts_samples_) {
    throw UsageError(bucket_hook_ ? "A communication hook is already registered."
                                  : "A communication hook divides for itself, so it cannot be used "
                                    "with count_samples.");
  }
  bucket_hook_ = std::move(hook);
  if (flow_) {
    flow_->set_hook(bucket_hook_);
  }
}

void Reducer::track(const at::Tensor& output, Forward forward) {
  check_not_retired();
  note_training_thread();
  when_backward_reaches(output, [weak = self_, forward] {
    const auto self = weak.lock();
    if (!self || !self->enrolment_) {
      return;
    }
    const std::scoped_lock lock(self->mutex_);
    // A frozen model, such as the discriminator in a generator's step, has nothing to exchange.
    if (trainable(self->snapshot_.parameters()) || trainable(self->model_->tensors().parameters)) {
      in_hook(self->rethrow(), [&] { self->enter_pass(forward); });
    }
  });
}

void Reducer::inspect_model() {
  ModelLists<at::Tensor> tensors = model_->tensors();
  if (!snapshot_.matches(tensors.parameters)) {
    flow_->suspend();
  } else if (options_.sharding && edition_ != options_.sharding->edition()) {
    start_flow();
    flow_->include_all();
  }
  if (options_.broadcast_buffers) {
    buffers_ = std::move(tensors.buffers);
  }
}

std::int64_t Reducer::ready_buckets(Pass pass) {
  const std::scoped_lock lock(mutex_);
  if (!in_pass_ || !flow_->is_open() || flow_->is_suspended()) {
    return 0;
  }
  return pass == Pass::Ended ? INT64_MAX : static_cast<std::int64_t>(flow_->ready());
}

void Reducer::send_buckets(std::size_t count) {
  const std::scoped_lock lock(mutex_);
  const c10::NoGradGuard no_grad;
  flow_->send_agreed(count);
}

GradientFlow::Pace Reducer::pace() const {
  if (gathers()) {
    return GradientFlow::Pace::AtTheFlush;
  }
  // Ranks may fill the buckets of two reducers in different orders, but must launch them in one.
  // Reducers close from the oldest on, so only the oldest can launch before its turn.
  const DeviceLink* link = comm_->device_link();
  if (link != nullptr && link->transport() != nullptr && flow_->has_early_buckets()) {
    if (before_step_) {
      return GradientFlow::Pace::AtTheFlush;
    }
    for (const auto& listener : Enrolment::listeners()) {
      const auto* older = dynamic_cast<const Reducer*>(listener.get());
      if (older == this) {
        break;
      }
      if (older != nullptr && has_streams(older->snapshot_.device()) &&
          trainable(older->snapshot_.parameters())) {
        return GradientFlow::Pace::AtTheFlush;
      }
    }
  }
  return GradientFlow::Pace::AsTheyFill;
}

void Reducer::enter_pass(Forward forward) {
  // Before autograd writes to a bucket, which a forked child shares with its parent.
  check_origin(origin_);
  connect();
  enrolment_->follow_current_backward();
  if (!std::exchange(in_pass_, true)) {
    inspect_model();
    hooks_->refresh();
    flow_->begin_pass(pace());
    if (weighting_.begin_pass(snapshot_.parameters())) {
      flow_->include_all();
    }
  }
  if (sync_ && forward == Forward::Synchronised && !flow_->is_open()) {
    flow_->open(blank_summary(0), weighting_.divisor());
  }
}

void Reducer::before_gradient(std::size_t parameter, const at::Tensor& gradient) {
  const std::scoped_lock lock(mutex_);
  in_hook(options_.rethrow, [&] {
    enter_pass(in_pass_ ? Forward::Local : Forward::Synchronised);
    if (finite_) {
      finite_->see(parameter, gradient, /*bypasses_comm=*/static_cast<bool>(bucket_hook_));
    }
    flow_->before_gradient(parameter, gradient);
  });
}

void Reducer::after_gradient(std::size_t parameter) {
  const std::scoped_lock lock(mutex_);
  if (in_pass_) {
    const c10::NoGradGuard no_grad;
    in_hook(options_.rethrow, [&] { flow_->after_gradient(parameter); });
  }
}

void Reducer::finish_backward() {
  const std::scoped_lock lock(mutex_);
  if (in_pass_) {
    in_hook(options_.rethrow, [this] { end_pass(); });
  }
}

void Reducer::end_pass() {
  if (gathers()) {
    try {
      options_.sharding->end_pass();
    } catch (...) {
      abort_backward(Clearing::Now);
      throw;
    }
  }
  in_pass_ = false;
  if (options_.is_driven) {
    return;
  }
  if (!flow_->is_open()) {
    weighting_.end_pass(snapshot_.parameters(), nullptr);
    return;
  }
  if (before_step_) {
    before_step_();
  }
  close();
}

void Reducer::abort_backward(Clearing clearing) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!flow_ || options_.is_driven) {
    in_pass_ = false;
    return;
  }
  try {
    if (gathers()) {
      options_.sharding->abort_pass();
    }
    if (!flow_->is_open()) {
      flow_->open(blank_summary(0), weighting_.divisor());
    }
    flow_->flush_anything();
    StepSummary summary = blank_summary(snapshot_.parameters().size());
    summary.claim(Claim::Aborted);
    comm_->start(kClosing, [summary](const CallScope& scope) { summary.count(scope); });
  } catch (const std::exception& error) {
    give_up(comm_->job(), "to abort a step", error);
  }
  drop_step(clearing);
}

void Reducer::drop_step(Clearing clearing) {
  flow_->abort(clearing);
  weighting_.reset();
  in_pass_ = false;
}

void Reducer::end_step() {
  const std::scoped_lock lock(mutex_);
  check_not_retired();
  connect();
  flow_->is_open() ? close() : step_without_a_pass();
}

bool Reducer::step_without_a_pass() {
  inspect_model();
  flow_->begin_pass(pace());
  flow_->open(blank_summary(0), weighting_.divisor());
  return close();
}

bool Reducer::shadow_step() {
  const std::scoped_lock lock(mutex_);
  check_not_retired();
  if (gathers()) {
    throw UsageError(
        "join cannot be used with sharded parameters, because every forward pass needs all ranks. "
        "Give a rank that has run out an empty batch, and use count_samples.");
  }
  connect();
  running_ = false;
  const auto resume = c10::make_scope_exit([this] { running_ = true; });
  while (true) {
    flow_->clear_stale();
    try {
      return step_without_a_pass();
    } catch (const StepAbortedError&) {
      enrolment_->abort_the_others();
    }
  }
}

StepSummary Reducer::blank_summary(std::size_t parameters) const {
  StepSummary summary(comm_->info(), parameters);
  if (running_) {
    summary.claim(Claim::Running);
  }
  weighting_.vote(summary);
  return summary;
}

StepSummary Reducer::exchange() {
  StepSummary summary = blank_summary(snapshot_.parameters().size());
  if (flow_->is_suspended()) {
    summary.claim(Claim::ModelChanged);
  }
  flow_->vote(summary);
  if (drift_ && running_ && !flow_->is_suspended()) {
    drift_->vote(summary);
  }
  summary.set(StepSummary::Total::BufferFingerprint, fingerprint(buffers_));
  comm_->run(kClosing, [&](const CallScope& scope) { summary.count(scope); });
  return summary;
}

bool Reducer::close() {
  const c10::NoGradGuard no_grad;
  try {
    flow_->flush();
    StepSummary result = exchange();
    refuse_bad_step(result);
    if (result.any(Claim::ModelChanged)) {
      adopt_changed_model(result);
      result = exchange();
    }
    flow_->complete(result, weighting_.divisor().of(result));
    if (finite_) {
      finite_->end_step();
    }
    if (drift_) {
      drift_->end_step(result, running_);
    }
    weighting_.end_pass(snapshot_.parameters(), &result);
    broadcast_buffers(result);
    return result.any(Claim::Running);
  } catch (const StepAbortedError&) {
    drop_step();
    throw;
  } catch (const RefusedStep& refusal) {
    drop_step();
    throw UsageError(refusal.what());
  } catch (const std::exception& error) {
    give_up(comm_->job(), "at the end of backward()", error);
    drop_step();
    throw;
  }
}

void Reducer::refuse_bad_step(const StepSummary& result) const {
  const GroupInfo& info = comm_->info();
  if (result.any(Claim::Aborted)) {
    throw StepAbortedError(describe_abort(in_the_job(info, result.ranks(Claim::Aborted))));
  }
  if (result.any(Claim::Counted) && result.any(Claim::Uncounted)) {
    throw RefusedStep(
        text("This step's gradients come from backward passes with count_samples, on ",
             names_of(info, result.ranks(Claim::Counted)), ", and without it, on ",
             names_of(info, result.ranks(Claim::Uncounted)),
             ". Call it before every pass on every rank, with 0 for an empty batch."));
  }
}

void Reducer::adopt_changed_model(const StepSummary& result) {
  const bool changed_everywhere =
      std::ssize(result.ranks(Claim::ModelChanged)) == comm_->info().size();
  const bool spoilt = !changed_everywhere && flow_->has_early_buckets();
  ParameterSnapshot snapshot(*model_);
  comm_->run("the comparison of the models", [&](const CallScope& scope) {
    require_equal(scope, describe_parameters(snapshot), "Change the model alike on every rank.");
    require_equal(scope, describe_values(snapshot),
                  "Give a new parameter the same values on every rank, or wrap the model again.");
  });
  snapshot_ = std::move(snapshot);
  hooks_.emplace(snapshot_.parameters(), static_cast<GradientListener&>(*this));
  start_flow();
  flow_->include_all();
  if (spoilt) {
    throw StepAbortedError(text(
        "A parameter was replaced on ", names_of(comm_->info(), result.ranks(Claim::ModelChanged)),
        " alone. Gradients are cleared on every rank; start the step again."));
  }
}

void Reducer::broadcast_buffers(const StepSummary& result) {
  const std::vector<at::Tensor> buffers = std::exchange(buffers_, {});
  const std::vector<int> running = result.ranks(Claim::Running);
  const std::int64_t expected = std::int64_t{fingerprint(buffers)} * comm_->info().size();
  if (result.total(StepSummary::Total::BufferFingerprint) != expected) {
    const std::vector<std::string> lines = describe_buffers(*model_);
    comm_->run("the comparison of the models", [&](const CallScope& scope) {
      require_equal(scope, lines, "Turn broadcast_buffers off if the ranks' buffers may differ.");
    });
  }
  if (!buffers.empty() && !running.empty()) {
    comm_->run("the broadcast of buffers",
               [&](const CallScope& scope) { broadcast_tensors(scope, buffers, running.front()); });
  }
}

}  // namespace isograd
