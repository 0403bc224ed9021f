// The reducer's work in a step. reducer_setup.cpp has its construction and its connection.

#include "gradients/reducer.h"

#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/c10d/device_group.h"
#include "compat/autograd.h"
#include "compat/autograd_threads.h"
#include "gradients/replicas.h"
#include "job/job.h"
#include "trace/meter.h"

namespace isograd {
namespace {

constexpr const char* kCommit = "the exchange at the end of backward()";
constexpr const char* kOwnBuffers = "Turn broadcast_buffers off if the ranks' buffers may differ.";

/// For a rank that can no longer keep in step with the others.
void give_up(Job& job, const char* action, const std::exception& cause) noexcept {
  job.give_up(Fault::Peer, text("Rank ", job.rank(), " failed ", action, ": ", cause.what()));
}

bool any_trainable(const std::vector<at::Tensor>& parameters) {
  return std::ranges::any_of(parameters, &at::Tensor::requires_grad);
}

/// The ranks that set `flag`, as the job numbers them.
std::vector<int> job_ranks(const GroupInfo& info, const StepSummary& summary, RankFlag flag) {
  return c10::fmap(summary.ranks(flag), [&](int rank) { return info.members[rank]; });
}

/// Runs a part of the commit. If it throws, this rank has left the others behind, so the job fails.
template <typename Action>
auto or_fail_job(Job& job, Action action) {
  try {
    return action();
  } catch (const StepAbortedError&) {
    throw;  // All ranks throw this one at the same point.
  } catch (const std::exception& error) {
    give_up(job, "at the end of backward()", error);
    throw;
  }
}

/// Throws alike on all ranks if the step cannot be committed.
void check_outcome(const GroupInfo& info, const StepSummary& summary) {
  if (summary.any(RankFlag::Aborted)) {
    throw StepAbortedError(describe_abort(job_ranks(info, summary, RankFlag::Aborted)));
  }
  if (summary.any(RankFlag::Counted) && summary.any(RankFlag::Uncounted)) {
    throw UsageError(text("This step's gradients come from backward passes with count_samples, on ",
                          rank_list(job_ranks(info, summary, RankFlag::Counted)),
                          ", and without it, on ",
                          rank_list(job_ranks(info, summary, RankFlag::Uncounted)),
                          ". Call it before every pass on every rank, with 0 for an empty batch."));
  }
}

}  // namespace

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

void Reducer::track(const at::Tensor& output, PassKind kind) {
  check_not_retired();
  note_training_thread();
  when_backward_reaches(output, [weak = self_, kind] {
    const auto self = weak.lock();
    if (!self || self->phase() == StepPhase::Retired) {
      return;
    }
    const std::scoped_lock lock(self->mutex_);
    // A frozen model, such as the discriminator in a generator's step, has nothing to exchange.
    if (any_trainable(self->parameters()) || any_trainable(self->model_->tensors().parameters)) {
      in_hook(self->rethrow(), [&] { self->enter_pass(kind); });
    }
  });
}

at::Tensor Reducer::track_loss(const at::Tensor& loss, PassKind kind) {
  if (!loss.defined() || !loss.is_floating_point()) {
    throw UsageError("track needs a floating-point loss.");
  }
  const c10::AutoGradMode grad_mode(true);
  at::Tensor tracked = (loss.requires_grad() ? loss : loss.detach().requires_grad_()).alias();
  track(tracked, kind);
  return tracked;
}

void Reducer::enter_pass(PassKind kind) {
  // Before autograd writes to a bucket, which a forked child shares with its parent.
  check_origin(origin_);
  connect();
  step()->enter_pass(*this, kind);
}

void Reducer::before_gradient(std::size_t parameter, const at::Tensor& gradient) {
  const std::scoped_lock lock(mutex_);
  in_hook(rethrow(), [&] {
    // If a tracked output has begun the pass, that output has decided its kind.
    enter_pass(is_in_pass() ? PassKind::Local : PassKind::Sync);
    if (finite_) {
      finite_->see(parameter, gradient, /*bypasses_comm=*/bucket_hook_ || hybrid_);
    }
    scheduler_->before_gradient(parameter, gradient);
  });
}

void Reducer::after_gradient(std::size_t parameter) {
  const std::scoped_lock lock(mutex_);
  if (is_in_pass()) {
    const c10::NoGradGuard no_grad;
    in_hook(rethrow(), [&] { scheduler_->after_gradient(parameter); });
  }
}

void Reducer::prepare() {
  ModelLists<at::Tensor> tensors = model_->tensors();
  if (!snapshot_.matches(tensors.parameters)) {
    scheduler_->mark_outdated();
    hooks_->follow_shapes();
    check_resized_parameters();
  } else {
    follow_new_shards();
  }
  if (options_.broadcast_buffers) {
    buffers_ = std::move(tensors.buffers);
  }
  scheduler_->begin_pass(send_timing());
}

void Reducer::check_resized_parameters() const {
  for (std::size_t index = 0; index < parameters().size(); ++index) {
    const at::Tensor& parameter = parameters()[index];
    if (const auto shards = gradient_shards(parameter);
        shards && shards->count != parameter.numel()) {
      throw UsageError(
          describe_resize("The parameter " + snapshot_.name(index), *shards, parameter));
    }
    if (parameter.grad().defined() && parameter.grad().sizes() != parameter.sizes()) {
      throw UsageError(text("The parameter ", snapshot_.name(index), " was resized to ",
                            parameter.sizes(), ", but still has a gradient of ",
                            parameter.grad().sizes(),
                            ". Set gradients to None when you resize a parameter."));
    }
  }
}

bool Reducer::launches_on_device() const {
  return comm_->info().size() > 1 && (comm_->device_group() != nullptr ||
                                      (hybrid_ && hybrid_->shards->device_group() != nullptr));
}

bool Reducer::could_launch_early() const {
  return options_.may_launch_early && step()->may_launch_early(*this);
}

// All ranks must launch a device's collectives in one order. A rank that aborts cannot know which
// wrappers the others' passes reach, so only one wrapper may have launches to make up for.
bool Reducer::sends_before_summary() const {
  return !launches_on_device() || (!gate_ && all_launch_early_);
}

SendTiming Reducer::send_timing() const {
  const bool must_wait =
      gate_ ||
      (launches_on_device() && (round_listener_ || !all_launch_early_ || !could_launch_early()));
  return must_wait ? SendTiming::OnFlush : SendTiming::WhenFull;
}

bool Reducer::send_one_bucket() {
  const std::scoped_lock lock(mutex_);
  const BucketState& state = scheduler_->state();
  if (phase() != StepPhase::SyncPass || !sends_before_summary() || state.sent == state.plan.early) {
    return false;
  }
  send_buckets(state.sent + 1);
  return true;
}

bool Reducer::trains_on_device() const {
  // A model that is frozen for another's steps, as in a GAN, keeps its turn.
  return options_.may_launch_early && has_streams(snapshot_.device()) &&
         (has_trained_ || any_trainable(parameters()));
}

void Reducer::begin_pass() {
  has_trained_ = true;
  hooks_->refresh();
  if (weighting_.begin_pass(parameters())) {
    scheduler_->adopt_gradients();
  }
}

void Reducer::begin_sync(Attendance attendance) {
  if (!gate_ && round_listener_ && is_in_pass() && !std::exchange(round_is_announced_, true)) {
    announce_round();
  }
  if (launches_on_device() && sends_before_summary()) {
    for (const auto& each : {comm_, scheduler_->state().shard_comm()}) {
      if (DeviceGroup* group = each->device_group()) {
        group->set_bucket_source([weak = self_] {
          const auto self = weak.lock();
          return self && self->send_one_bucket();
        });
      }
    }
  }
  scheduler_->begin_sync(summary_of_rank(attendance, 0), weighting_.divisor());
}

std::size_t Reducer::ready_buckets(Progress progress) {
  const std::scoped_lock lock(mutex_);
  if (phase() != StepPhase::SyncPass || scheduler_->is_outdated()) {
    return 0;
  }
  return progress == Progress::EndOfPass ? scheduler_->state().plan.early : scheduler_->ready();
}

void Reducer::send_buckets(std::size_t end) {
  const std::scoped_lock lock(mutex_);
  const c10::NoGradGuard no_grad;
  begin_joined_sync();  // Only a rank that has joined gets here without a sync pass.
  scheduler_->flush(end);
}

void Reducer::begin_joined_sync() {
  if (!has_begun_sync()) {
    scheduler_->clear_stale_gradients();
    has_shadowed_ = true;
    trace::begin_step();
    Step::begin_sync(*this, Attendance::Joined);
  }
}

void Reducer::announce_round() const {
  if (round_listener_) {
    round_listener_();
  }
}

void Reducer::end_pass() {
  scheduler_->end_pass();
  if (gate_) {
    gate_->end_pass();
  }
  if (!has_begun_sync() && step() == Step::automatic()) {  // A pipeline has no counts.
    weighting_.end_pass(parameters(), nullptr);
  }
}

StepSummary Reducer::summary_of_rank(Attendance attendance, std::size_t parameters) const {
  StepSummary summary(comm_->info(), parameters);
  summary.set(RankFlag::Running, attendance == Attendance::Running);
  weighting_.summarize(summary);
  return summary;
}

StepSummary Reducer::exchange_summaries(Attendance attendance) {
  StepSummary summary = summary_of_rank(attendance, parameters().size());
  summary.set(RankFlag::ModelChanged, scheduler_->is_outdated());
  summary.set(RankFlag::LaunchesLate, launches_on_device() && !could_launch_early());
  scheduler_->summarize(summary);
  if (drift_ && attendance == Attendance::Running && !scheduler_->is_outdated()) {
    drift_->summarize(summary);
  }
  summary.set(StepTotal::BufferFingerprint, fingerprint(buffers_));
  comm_->run(kCommit, [&](const CallScope& scope) { summary.all_reduce(scope); });
  return summary;
}

bool Reducer::commit(Attendance attendance) {
  const c10::NoGradGuard no_grad;
  StepSummary summary = or_fail_job(comm_->job(), [&] {
    if (sends_before_summary()) {
      scheduler_->flush();
    }
    return exchange_summaries(attendance);
  });
  const auto running = std::ssize(summary.ranks(RankFlag::Running));
  lacks_ranks_ = running > 0 && running < comm_->info().size();
  check_outcome(comm_->info(), summary);
  all_launch_early_ = !summary.any(RankFlag::LaunchesLate);
  std::optional<ParameterSnapshot> changed;
  if (summary.any(RankFlag::ModelChanged)) {
    all_or_none(*comm_, "follow the change of its model", [&] { changed.emplace(*model_); });
  }
  or_fail_job(comm_->job(), [&] {
    if (changed) {
      adopt_changed_model(summary, *std::move(changed));
      summary = exchange_summaries(attendance);
    }
    scheduler_->commit(summary, weighting_.divisor().of(summary));
    if (finite_) {
      finite_->end_step();
    }
    if (drift_) {
      drift_->end_step(summary, attendance == Attendance::Running);
    }
    if (shard_drift_ && gate_) {
      check_shard_drift();
    }
    weighting_.end_pass(parameters(), &summary);
    broadcast_buffers(summary);
  });
  if (bucket_hook_) {
    agree_on_hook_failure();
  }
  round_is_announced_ = false;
  return summary.any(RankFlag::Running);
}

void Reducer::note_edit() {
  if (shard_drift_) {
    shard_drift_->suspect();
  }
}

void Reducer::check_shard_drift() {
  StepSummary summary(hybrid_->copies->info(), 0);
  shard_drift_->summarize(summary);
  hybrid_->copies->run(kCommit, [&](const CallScope& scope) { summary.all_reduce(scope); });
  shard_drift_->end_step(summary, /*is_running=*/true);
}

void Reducer::agree_on_hook_failure() {
  const std::exception_ptr error = std::exchange(hook_error_, nullptr);
  std::optional<AgreedFailure> failure;
  comm_->run(kCommit, [&](const CallScope& scope) {
    failure =
        agree_on_failure(scope, error ? std::optional<LocalFailure>(std::in_place) : std::nullopt)
            .failure;
  });
  if (error) {
    std::rethrow_exception(error);
  }
  if (failure) {
    throw StepAbortedError(describe_abort(failure->ranks));
  }
}

void Reducer::adopt_changed_model(const StepSummary& summary, ParameterSnapshot snapshot) {
  const std::vector<int> changed = job_ranks(comm_->info(), summary, RankFlag::ModelChanged);
  // Those ranks have sent zeros in their early buckets, and the others their gradients.
  const bool has_lost_gradients =
      std::ssize(changed) < comm_->info().size() && scheduler_->state().plan.early > 0;
  comm_->run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, describe_parameters(snapshot), "Change the model alike on every rank.");
    require_equal(scope, describe_values(snapshot),
                  "Give a new parameter the same values on every rank, or wrap the model again.");
  });
  snapshot_ = std::move(snapshot);
  attach();
  make_scheduler();
  scheduler_->adopt_gradients();
  if (has_lost_gradients) {
    throw StepAbortedError(
        text("A parameter was replaced on ", rank_list(changed),
             " alone. Gradients are cleared on every rank; start the step again."));
  }
}

void Reducer::broadcast_buffers(const StepSummary& summary) {
  std::vector<at::Tensor> buffers = std::exchange(buffers_, {});
  const std::vector<int> running = summary.ranks(RankFlag::Running);
  const std::int64_t expected = std::int64_t{fingerprint(buffers)} * comm_->info().size();
  if (summary.total(StepTotal::BufferFingerprint) != expected) {
    buffers = common_buffers(*comm_, *model_, kOwnBuffers);
  }
  if (!buffers.empty() && !running.empty()) {
    comm_->run("the broadcast of buffers",
               [&](const CallScope& scope) { broadcast_tensors(scope, buffers, running.front()); });
  }
}

void Reducer::announce_abort() noexcept {
  if (!scheduler_) {
    return;
  }
  try {
    if (gate_) {
      gate_->abort_pass();
    }
    if (!has_begun_sync()) {
      // The other ranks send the buckets of the plan that their pass has prepared.
      if (is_sharded() && snapshot_.matches(model_->tensors().parameters)) {
        follow_new_shards();
      }
      begin_sync(Attendance::Running);
    }
    if (sends_before_summary()) {
      scheduler_->send_anything();
    }
    const auto summary =
        std::make_shared<StepSummary>(summary_of_rank(Attendance::Running, parameters().size()));
    summary->set(RankFlag::Aborted);
    comm_->start(kCommit, [summary](const CallScope& scope) { summary->all_reduce(scope); });
  } catch (const std::exception& error) {
    give_up(comm_->job(), "to abort a step", error);
  }
}

void Reducer::discard(Clearing clearing) {
  if (scheduler_) {
    scheduler_->abort(clearing);
    weighting_.reset();
    hook_error_ = nullptr;
  }
}

bool Reducer::abort_forward() {
  // Activation checkpointing runs forward inside backward, whose failure aborts the step by itself.
  // A pipeline catches its stages' exceptions itself.
  if (current_task() != kNoTask || !scheduler_ || phase() == StepPhase::Retired ||
      step() != Step::automatic() || !any_trainable(parameters()) ||
      (gate_ && gate_->is_in_forward())) {
    return false;
  }
  if (std::ranges::any_of(parameters(), [](const auto& each) { return each.grad().defined(); })) {
    warn(
        "An exception in forward has aborted the step, and cleared the gradients on all ranks. If "
        "you accumulate gradients, start again from the step's first micro-batch.");
  }
  step()->abort_all();
  return true;
}

void Reducer::end_step() {
  check_not_retired();
  connect();
  Step::commit(*this);
}

void Reducer::check_joinable() const {
  if (options_.replicate_group) {
    throw UsageError(
        "join does not work with replicate_group. Give a rank that has run out of batches empty "
        "ones, and use count_samples.");
  }
}

Shadowed Reducer::shadow() {
  check_not_retired();
  check_joinable();
  connect();
  if (const Shadowed shadowed = gate_ ? gate_->shadow() : Shadowed::Step;
      shadowed != Shadowed::Step) {
    return shadowed;
  }
  while (true) {
    try {
      const std::scoped_lock lock(mutex_);
      begin_joined_sync();
      return Step::commit(*this, Attendance::Joined) ? Shadowed::Step : Shadowed::Nothing;
    } catch (const StepAbortedError&) {
      // The running ranks have aborted all their wrappers, and will try the step again.
      step()->abort_all(this);
      if (gate_) {
        return Shadowed::Exchange;
      }
    }
  }
}

void Reducer::end_join(bool ran_to_the_end) {
  const std::scoped_lock lock(mutex_);
  check_not_retired();
  connect();
  round_is_announced_ = false;
  lacks_ranks_ = false;
  const at::Tensor root = at::full({}, ran_to_the_end ? comm_->info().rank : 0, at::kInt);
  comm_->run(Operation::all_reduce(root, ReduceOp::Max), "the end of join");
  broadcast(parameters(), root.item<int>());
  if (options_.broadcast_buffers) {
    broadcast(common_buffers(*comm_, *model_, kOwnBuffers), root.item<int>());
  }
  if (std::exchange(has_shadowed_, false)) {
    Step::discard(*this);
  }
}

}  // namespace isograd
