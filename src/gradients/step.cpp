#include "gradients/step.h"

#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "compat/autograd.h"
#include "trace/meter.h"

namespace isograd {
namespace {

void refuse_if_committing(const StepParticipant& participant) {
  if (participant.phase() == StepPhase::Committing) {
    throw UsageError("A communication hook cannot run a backward pass or a step of its own model.");
  }
}

StepPhase phase_after_pass(const StepParticipant& participant) {
  return participant.has_begun_sync() ? StepPhase::AwaitingCommit : StepPhase::Idle;
}

}  // namespace

const std::shared_ptr<Step>& Step::automatic() {
  // Never destroyed: a wrapper with static storage may outlive it.
  static const auto* const instance =
      new std::shared_ptr(std::make_shared<Step>(Trigger::EndOfBackward));
  return *instance;
}

void Step::add(const std::shared_ptr<StepParticipant>& participant) {
  const std::scoped_lock lock(participants_mutex_);
  std::erase_if(participants_, [](const auto& entry) { return entry.second.expired(); });
  participant->id_ = ++last_id_;
  participant->commit_ends_step_ = trigger_ == Trigger::EndOfBackward;
  participants_.emplace(participant->id_, participant);
}

std::vector<std::shared_ptr<StepParticipant>> Step::participants() const {
  std::vector<std::shared_ptr<StepParticipant>> all;
  std::unique_lock lock(participants_mutex_);
  std::ranges::transform(participants_, std::back_inserter(all),
                         [](const auto& entry) { return entry.second.lock(); });
  lock.unlock();  // Dropping a participant may run its destructor.
  std::erase_if(all, [](const auto& each) { return !each || each->phase() == StepPhase::Retired; });
  return all;
}

bool Step::lacks_ranks() const {
  return std::ranges::any_of(participants(), [](const auto& each) { return each->lacks_ranks(); });
}

void Step::enter_pass(StepParticipant& participant, PassKind kind) {
  const std::scoped_lock lock(participant.mutex_);
  refuse_if_committing(participant);
  if (const int task = current_task(); std::exchange(participant.watched_task_, task) != task) {
    watch_current_pass(participant.id_);
  }
  if (!participant.is_in_pass()) {
    trace::begin_step();
    participant.phase_ = participant.has_begun_sync() ? StepPhase::SyncPass : StepPhase::LocalPass;
    participant.prepare();
    participant.begin_pass();
  }
  if (kind == PassKind::Sync && participant.sync() && !participant.has_begun_sync()) {
    participant.begin_sync(Attendance::Running);
    participant.phase_ = StepPhase::SyncPass;
  }
}

bool Step::may_launch_early(const StepParticipant& participant) const {
  // A pipeline's pass may reach a data-parallel wrapper too, which commits at the end of that pass.
  std::vector<std::shared_ptr<StepParticipant>> in_commit_order = automatic()->participants();
  if (this != automatic().get()) {
    std::ranges::move(participants(), std::back_inserter(in_commit_order));
  }
  const auto first = std::ranges::find_if(in_commit_order, [&](const auto& other) {
    return other.get() == &participant || other->trains_on_device();
  });
  return first != in_commit_order.end() && first->get() == &participant;
}

void Step::on_pass_end(const std::set<ParticipantId>& reached) {
  for (const auto& participant : participants()) {
    try {
      if (reached.contains(participant->id_)) {
        in_hook(participant->rethrow(), [&] { end_pass(*participant); });
      }
    } catch (...) {
      // The participant that threw has ended its own step.
      abort_all(participant.get(), Clearing::Now);
      throw;
    }
  }
}

void Step::end_pass(StepParticipant& participant) {
  const std::scoped_lock lock(participant.mutex_);
  if (!participant.is_in_pass()) {
    return;
  }
  try {
    participant.end_pass();
  } catch (...) {
    abort(participant, Clearing::Now);
    throw;
  }
  participant.phase_ = phase_after_pass(participant);
  if (trigger_ == Trigger::EndOfBackward && participant.has_begun_sync()) {
    commit(participant);
  }
}

void Step::begin_sync(StepParticipant& participant, Attendance attendance) {
  const std::scoped_lock lock(participant.mutex_);
  refuse_if_committing(participant);
  if (!participant.has_begun_sync()) {
    participant.prepare();
    participant.begin_sync(attendance);
    participant.phase_ = StepPhase::AwaitingCommit;
  }
}

bool Step::commit(StepParticipant& participant, Attendance attendance) {
  const std::scoped_lock lock(participant.mutex_);
  begin_sync(participant, attendance);
  participant.phase_ = StepPhase::Committing;
  try {
    const bool any_running = participant.commit(attendance);
    participant.phase_ = StepPhase::Idle;
    if (any_running && participant.commit_ends_step_) {
      trace::end_step();
    }
    return any_running;
  } catch (...) {
    discard(participant);
    throw;
  }
}

void Step::commit_all() {
  for (const auto& participant : participants()) {
    commit(*participant);
  }
}

void Step::abort_all(const StepParticipant* except, Clearing clearing) {
  forget_running_passes();
  // The other ranks may launch those buckets only once they have heard of the abort through another
  // participant. Until then, anything that synchronises this rank's device would block.
  std::vector<std::shared_ptr<StepParticipant>> launchers_last = participants();
  std::ranges::stable_partition(launchers_last,
                                [](const auto& each) { return !each->launches_to_abort(); });
  for (const auto& participant : launchers_last) {
    if (participant.get() != except) {
      abort(*participant, clearing);
    }
  }
}

void Step::abort(StepParticipant& participant, Clearing clearing) const {
  const std::scoped_lock lock(participant.mutex_);
  if (participant.phase() == StepPhase::Committing) {
    return;  // This thread is inside its commit, which the other ranks are in too.
  }
  if (trigger_ == Trigger::Request) {
    participant.phase_ = phase_after_pass(participant);
    return;
  }
  participant.announce_abort();
  discard(participant, clearing);
}

void Step::discard(StepParticipant& participant, Clearing clearing) {
  const std::scoped_lock lock(participant.mutex_);
  participant.phase_ = StepPhase::Idle;
  participant.discard(clearing);
}

std::string describe_abort(const std::vector<int>& ranks) {
  return text("The forward or backward pass threw on ", rank_list(ranks),
              ". Gradients are cleared on every rank; start the step again.");
}

}  // namespace isograd
