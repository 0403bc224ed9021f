#pragma once

// The state machine of a training step. A step is any number of backward passes that only
// accumulate, one that also sends buckets, and a commit, in which the ranks agree on the outcome
// and reduce the remaining gradients. Each wrapper goes through these phases:
//
//            begin_pass              begin_sync             end_pass
//     Idle -------------> LocalPass ------------> SyncPass ----------> AwaitingCommit
//      ^  <-------------                                   <----------       |
//      |      end_pass                                      begin_pass       | commit
//      +------------------------------ Committing <--------------------------+
//
// An abort leads back to `Idle`, with no gradients.

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "gradients/backward.h"

namespace isograd {

enum class StepPhase : std::uint8_t {
  Idle,
  /// Backward is running, and nothing has been sent.
  LocalPass,
  /// Backward is running, and buckets may be in flight.
  SyncPass,
  /// Backward has ended, and buckets may be in flight.
  AwaitingCommit,
  Committing,
  /// A newer wrapper has taken the model over. No phase follows.
  Retired,
};

/// Whether a backward pass is meant to end the step.
enum class PassKind : std::uint8_t { Sync, Local };

/// A rank that has run out of batches has joined: it commits the others' steps with zero gradients.
enum class Attendance : std::uint8_t { Running, Joined };

/// A wrapper's side of a step. It does the work of each transition, and `Step` decides when.
class StepParticipant {
 public:
  explicit StepParticipant(Rethrow rethrow) : rethrow_(rethrow) {}
  virtual ~StepParticipant() = default;

  [[nodiscard]] StepPhase phase() const { return phase_; }
  [[nodiscard]] bool is_in_pass() const {
    return phase_ == StepPhase::LocalPass || phase_ == StepPhase::SyncPass;
  }
  [[nodiscard]] bool has_begun_sync() const {
    return phase_ == StepPhase::SyncPass || phase_ == StepPhase::AwaitingCommit;
  }
  /// While this is false, as under `no_sync`, every pass is local. Returns the former value.
  bool set_sync(bool sync) { return std::exchange(sync_, sync); }
  [[nodiscard]] bool sync() const { return sync_; }
  [[nodiscard]] Rethrow rethrow() const { return rethrow_; }

 protected:
  /// Held during every transition. Autograd may run the hooks of one pass on several threads.
  std::recursive_mutex mutex_;

 private:
  friend class Step;

  /// Comes before each pass, and before a commit that no sync pass has prepared.
  virtual void prepare() = 0;
  virtual void begin_pass() = 0;
  /// Does not block. From here on buckets may be sent.
  virtual void begin_sync(Attendance attendance) = 0;
  /// May be collective. If it throws, the step is aborted.
  virtual void end_pass() = 0;
  /// Collective. Returns whether any rank is still running. If it throws, it does so on all ranks.
  virtual bool commit(Attendance attendance) = 0;
  /// Does not block. Makes the calls that the other ranks' commits wait for, and has those throw.
  virtual void announce_abort() noexcept = 0;
  /// Whether `announce_abort` launches buckets on a device.
  [[nodiscard]] virtual bool launches_to_abort() const { return false; }
  /// Local. Drops the step's state and all gradients.
  virtual void discard(Clearing clearing) = 0;
  /// Whether it has parameters on an accelerator, and would launch their buckets early.
  [[nodiscard]] virtual bool trains_on_device() const = 0;
  /// As `Step::lacks_ranks`.
  [[nodiscard]] virtual bool lacks_ranks() const = 0;

  const Rethrow rethrow_;
  std::atomic<StepPhase> phase_{StepPhase::Idle};
  bool sync_ = true;
  /// False in a pipeline, whose step may have several commits.
  bool commit_ends_step_ = true;
  std::uint64_t id_ = 0;
  int watched_task_ = -1;
};

/// Takes a set of participants through their steps, and is the only one to change their phases.
///
/// Participants commit in the order in which they were added, which is the same on all ranks. A
/// failure aborts every participant once, whether or not the pass had reached it, so that ranks
/// which got to different points stay in step. It never touches the participants of another `Step`.
class Step final : public BackwardWatcher {
 public:
  enum class Trigger : std::uint8_t {
    /// `backward()` commits the participants that it has reached, and aborts all if it throws.
    EndOfBackward,
    /// Only `commit_all` ends a step, even after a pass that threw. Each pipeline has such a step.
    Request,
  };

  /// The step that all data-parallel wrappers of the process share, as one loss may reach them all.
  static const std::shared_ptr<Step>& automatic();
  explicit Step(Trigger trigger) : trigger_(trigger) {}

  /// Local. The participant takes part until it is destroyed or retired.
  void add(const std::shared_ptr<StepParticipant>& participant);
  static void retire(StepParticipant& participant) { participant.phase_ = StepPhase::Retired; }
  [[nodiscard]] std::vector<std::shared_ptr<StepParticipant>> participants() const;

  /// Whether some ranks have joined and others have not, by any participant's last commit.
  [[nodiscard]] bool lacks_ranks() const;

  /// For a hook: the running pass has reached `participant`. Cheap to repeat.
  void enter_pass(StepParticipant& participant, PassKind kind);
  /// Whether `participant` may launch collectives on a device while backward runs. Ranks may fill
  /// two participants' buckets in different orders, but NCCL needs one order of launches, so only
  /// the participant that will commit first may.
  [[nodiscard]] bool may_launch_early(const StepParticipant& participant) const;

  /// Does not block. Lets buckets be sent outside a backward pass, unless they may be already.
  static void begin_sync(StepParticipant& participant, Attendance attendance);
  /// Collective. Ends the step outside a backward pass. Returns whether any rank is still running.
  static bool commit(StepParticipant& participant, Attendance attendance = Attendance::Running);
  void commit_all();
  /// Does not block. For code that learns of a failure, and will throw. `except` may be null.
  void abort_all(const StepParticipant* except = nullptr, Clearing clearing = safe_clearing());
  /// Local. Drops the participant's step and gradients, and tells no other rank.
  static void discard(StepParticipant& participant, Clearing clearing = Clearing::Now);

 private:
  void on_pass_end(const std::set<ParticipantId>& reached) override;
  void on_pass_failure(Clearing clearing) noexcept override { abort_all(nullptr, clearing); }

  void end_pass(StepParticipant& participant);
  void abort(StepParticipant& participant, Clearing clearing) const;

  const Trigger trigger_;
  mutable std::mutex participants_mutex_;
  std::map<ParticipantId, std::weak_ptr<StepParticipant>> participants_;
  ParticipantId last_id_ = 0;
};

/// The message of the `StepAbortedError` for a pass that threw on these ranks of the job.
std::string describe_abort(const std::vector<int>& ranks);

}  // namespace isograd
