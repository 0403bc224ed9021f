#pragma once

#include <isograd/data_parallel.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "compat/gradient_hooks.h"
#include "gradients/bucket_scheduler.h"
#include "gradients/drift.h"
#include "gradients/finite.h"
#include "gradients/model.h"
#include "gradients/param_layout.h"
#include "gradients/step.h"
#include "gradients/weighting.h"

namespace isograd {

struct ReducerOptions : DataParallelOptions {
  /// Whether the ranks start from rank 0's values.
  bool share_initial_parameters = true;
  bool share_initial_buffers = true;
  /// The gradients of these sharded optimizers' parameters are sharded as their state is.
  std::vector<std::shared_ptr<const Optimizer>> optimizers;
  /// Turn it off if another rank's backward pass may have to wait for this rank. A kernel that
  /// waits for that pass would hold up whatever synchronises this rank's device meanwhile.
  bool may_launch_early = true;
  Rethrow rethrow = nullptr;
  std::shared_ptr<Step> step = Step::automatic();
};

/// What a rank that has run out of batches has taken part in, for the others.
enum class Shadowed : std::uint8_t {
  /// No rank has a batch left.
  Nothing,
  /// One exchange of a `BucketGate`, which no update follows.
  Exchange,
  Step,
};

/// Something else that makes collective calls during backward. It decides when buckets are sent,
/// with `Reducer::send_buckets`, so that all ranks launch both kinds of call in one order.
class BucketGate {
 public:
  virtual ~BucketGate() = default;
  /// Collective, at the end of every pass. Throws a `StepAbortedError` if another rank's threw.
  virtual void end_pass() = 0;
  /// Takes the place of `end_pass`, or follows one that threw. Does not block.
  virtual void abort_pass() = 0;
  /// Collective, for a rank that has joined. Takes part in the others' next exchange. If that has
  /// ended a sync pass, it returns `Step`, and the caller commits.
  virtual Shadowed shadow() = 0;
  /// Whether the caller is inside a unit's call or a `gathered` block, where calls may be local.
  virtual bool is_in_forward() = 0;
};

/// Reduces one model's gradients over a group: what each data-parallel wrapper is made of. It hooks
/// the parameters, passes their gradients to a `BucketScheduler`, and does the work of its `Step`'s
/// transitions. One thread at a time.
class Reducer final : GradientListener, public StepParticipant {
  struct Key {};

 public:
  /// Gives the communicator that a reducer duplicates for its own use.
  using Parent = std::function<std::shared_ptr<Communicator>()>;

  /// Local. A gradient has one owner, so this retires an earlier reducer whose parameters are all
  /// in `model`, and refuses to share only some of them.
  static std::shared_ptr<Reducer> create(std::unique_ptr<Model> model, Parent parent,
                                         const ReducerOptions& options);
  Reducer(Key /*unused*/, std::unique_ptr<Model> model, Parent parent,
          const ReducerOptions& options);
  /// The communicator of the oldest reducer that has `parameter`, which this connects, or null.
  static std::shared_ptr<Communicator> comm_of(const at::Tensor& parameter);

  /// Collective. Compares the ranks' models, and shares the initial state. The first backward pass
  /// calls it if nothing else has.
  void connect();
  /// Collective over the new group only, so the old one may have failed. Drops the step in progress
  /// and connects again. A sharded model is not rebound, but rebuilt with a new optimizer.
  void rebind(Parent parent);
  /// Throws a `UsageError` if a newer reducer has taken the model over.
  void check_not_retired() const;

  /// As `DataParallel::count_samples`.
  void count_samples(std::int64_t count);
  void set_mean(Mean mean) { weighting_.set_mean(mean); }
  void set_bucket_hook(BucketHook hook);
  /// Runs `action`, if it is not null, once in each round: each call of `shadow` that a rank which
  /// has run out of batches must make. It may launch a collective on the device, which the buckets
  /// then follow.
  void set_round_listener(std::function<void()> action) { round_listener_ = std::move(action); }
  /// Has a pass that reaches `output`, which needs a `grad_fn`, take part in the step even if it
  /// reaches no parameter. A pass that reaches only `Local` outputs ends no step.
  void track(const at::Tensor& output, PassKind kind);
  /// As `DataParallel::track`. The tracked pass is local unless `kind` and `sync` both say
  /// otherwise.
  [[nodiscard]] at::Tensor track_loss(const at::Tensor& loss, PassKind kind = PassKind::Sync);

  /// Local, with each forward pass. Tells autograd of resized parameters. The start of a backward
  /// pass does that too, but too late if a resized parameter is the first that the pass reaches.
  void follow_resizes() {
    if (hooks_) {
      hooks_->follow_shapes();
    }
  }
  /// Does not block. For an exception in a forward pass, which this rank will not follow with the
  /// backward pass that the others wait for: aborts the step of every wrapper. Returns whether
  /// there was one to abort.
  bool abort_forward();
  /// Collective. Commits a step whose passes all ran under `no_sync`.
  void end_step();
  /// Collective. Gives all ranks the buffers of rank 0.
  void share_buffers();
  /// Local. Throws a `UsageError` if no rank may `shadow` the others.
  void check_joinable() const;
  /// Collective. Takes part in the other ranks' next step without a backward pass, and gets their
  /// gradients. With a gate, a step takes many calls.
  Shadowed shadow();
  /// Collective, after steps that some ranks shadowed without updating. Gives all ranks the state
  /// of one that ran to the end, and clears the gradients of those steps on the others.
  void end_join(bool ran_to_the_end);

  void set_gate(std::shared_ptr<BucketGate> gate) { gate_ = std::move(gate); }
  /// For the gate. How many buckets, from the first on, this rank has sent or could send now.
  enum class Progress : std::uint8_t { MidPass, EndOfPass };
  std::size_t ready_buckets(Progress progress);
  /// For the gate. Collective. Sends the buckets before `end` that have not been sent.
  void send_buckets(std::size_t end);
  /// For the gate, before each of its exchanges. Runs the round listener.
  void announce_round() const;

  [[nodiscard]] const Communicator& comm();
  [[nodiscard]] const std::shared_ptr<Step>& step() const { return options_.step; }
  [[nodiscard]] const std::vector<at::Tensor>& parameters() const { return snapshot_.parameters(); }
  [[nodiscard]] bool is_sharded() const { return !options_.optimizers.empty(); }
  /// Local. The ranks of one group may have edited its sharded weights.
  void note_edit();
  /// Set under hybrid sharding. Needs `connect`.
  [[nodiscard]] const std::optional<HybridRanks>& hybrid() const { return hybrid_; }
  [[nodiscard]] bool has_param_dtype() const { return options_.param_dtype.has_value(); }
  /// From the layout: how the parameter's gradient is sharded, if it is.
  [[nodiscard]] std::optional<ShardSpec> gradient_shards(const at::Tensor& parameter) const;
  /// Whether communication runs beside the computation. Needs `connect`.
  [[nodiscard]] bool overlaps() const;
  /// Whether the ranks' weights are compared. Needs `connect`.
  [[nodiscard]] bool checks_drift() const { return drift_.has_value(); }

 private:
  void before_gradient(std::size_t parameter, const at::Tensor& gradient) override;
  void after_gradient(std::size_t parameter) override;

  void prepare() override;
  void begin_pass() override;
  void begin_sync(Attendance attendance) override;
  void end_pass() override;
  bool commit(Attendance attendance) override;
  void announce_abort() noexcept override;
  [[nodiscard]] bool launches_to_abort() const override {
    return scheduler_ && launches_on_device() && sends_before_summary();
  }
  void discard(Clearing clearing) override;
  [[nodiscard]] bool trains_on_device() const override;
  [[nodiscard]] bool lacks_ranks() const override { return lacks_ranks_; }

  void retire_older_reducers();
  /// Hooks the snapshot's parameters, and enters this reducer in their layouts.
  void attach();
  void add_to_layouts(const ParamLayout& facts);
  /// Local. Makes a new scheduler if an optimizer has got a new group of parameters.
  void follow_new_shards();
  /// Collective if the model is sharded.
  void make_scheduler();
  void make_scheduler(const std::vector<bool>& expected);
  void open_communicators();
  void broadcast(const std::vector<at::Tensor>& tensors, int root);

  void enter_pass(PassKind kind);
  void begin_joined_sync();
  void check_resized_parameters() const;
  [[nodiscard]] bool launches_on_device() const;
  [[nodiscard]] bool could_launch_early() const;
  /// Whether the early buckets come before the exchange of summaries. If so, a rank that aborts
  /// sends them too. The answer is the same on all ranks.
  [[nodiscard]] bool sends_before_summary() const;
  [[nodiscard]] SendTiming send_timing() const;
  bool send_one_bucket();
  [[nodiscard]] StepSummary summary_of_rank(Attendance attendance, std::size_t parameters) const;
  StepSummary exchange_summaries(Attendance attendance);
  void adopt_changed_model(const StepSummary& summary, ParameterSnapshot snapshot);
  void check_shard_drift();
  void agree_on_hook_failure();
  void broadcast_buffers(const StepSummary& summary);

  /// Not `enable_shared_from_this`, with which pybind11 would ignore the binding's own deleter.
  std::weak_ptr<Reducer> self_;
  const Origin origin_;
  const std::unique_ptr<Model> model_;
  const ReducerOptions options_;
  ParameterSnapshot snapshot_;
  Parent parent_;
  std::shared_ptr<BucketGate> gate_;

  // These belong to the group. `connect` sets them, the scheduler last.
  std::shared_ptr<Communicator> comm_;
  std::optional<HybridRanks> hybrid_;
  bool cpu_overlap_pays_ = false;
  /// Whether all ranks `could_launch_early` at the last commit.
  bool all_launch_early_ = false;
  std::optional<DriftCheck> drift_;
  /// Under hybrid sharding, for the copies of this rank's ranges of the weights.
  std::optional<DriftCheck> shard_drift_;
  std::optional<FiniteCheck> finite_;
  std::optional<BucketScheduler> scheduler_;

  std::vector<LayoutEntry> layout_entries_;
  /// The `layout_revision` at which the scheduler's shards were last compared with the layouts.
  std::uint64_t layout_revision_ = 0;
  std::optional<GradientHooks> hooks_;
  Weighting weighting_;
  BucketHook bucket_hook_;
  /// The first exception that the hook has thrown in this commit.
  std::exception_ptr hook_error_;
  std::function<void()> round_listener_;
  /// Without a gate, a round lasts until a step is not aborted.
  bool round_is_announced_ = false;
  /// Whether this rank has other ranks' gradients, from a step that it has shadowed.
  bool has_shadowed_ = false;
  bool lacks_ranks_ = false;
  /// Whether any parameter has been trainable at some time.
  bool has_trained_;
  bool counts_samples_ = false;
  /// The buffers that the commit will broadcast.
  std::vector<at::Tensor> buffers_;
};

}  // namespace isograd
