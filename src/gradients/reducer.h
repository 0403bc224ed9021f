#pragma once

#include <isograd/data_parallel.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "comm/communicator.h"
#include "compat/gradient_hooks.h"
#include "gradients/backward.h"
#include "gradients/drift.h"
#include "gradients/finite.h"
#include "gradients/flows.h"
#include "gradients/model.h"
#include "gradients/sharding.h"
#include "gradients/weighting.h"

namespace isograd {

struct ReducerOptions : DataParallelOptions {
  /// Whether the ranks start from rank 0's values.
  bool share_initial_parameters = true;
  bool share_initial_buffers = true;
  /// Null for a model whose gradients are all whole.
  std::shared_ptr<Sharding> sharding;
  Rethrow rethrow = nullptr;
  /// Whether only `end_step` ends a step, even one with a pass that threw. The last pass, which is
  /// the one outside `no_sync`, then only starts buckets.
  bool is_driven = false;
};

/// Keeps the gradients of a model's replicas equal. It follows the backward passes, decides which
/// of them end a step, and holds the closing exchange. One thread at a time.
class Reducer final : GradientListener, public BackwardListener {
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

  /// Collective. Compares the ranks' models, and shares the initial state. The first backward pass
  /// calls it if nothing else has.
  void connect();

  /// Whether passes that start now end a step. Returns the former value.
  bool set_sync(bool sync) { return std::exchange(sync_, sync); }
  [[nodiscard]] bool sync() const { return sync_; }
  /// As `DataParallel::count_samples`.
  void count_samples(std::int64_t count);
  void set_mean(Mean mean) { weighting_.set_mean(mean); }
  void set_bucket_hook(BucketHook hook);
  /// Runs `action`, if it is not null, at the end of each pass that ends a step. It may launch a
  /// collective on the device, which buckets then follow.
  void set_before_step(std::function<void()> action) { before_step_ = std::move(action); }

  enum class Forward : std::uint8_t { Synchronised, Local };
  /// Has a pass that reaches `output`, which needs a `grad_fn`, take part even if it reaches no
  /// parameter. A pass that reaches only `Local` outputs ends no step.
  void track(const at::Tensor& output, Forward forward);

  /// Collective. Ends a step that is driven, or whose passes all ran under `no_sync`.
  void end_step();
  /// Collective. Gives all ranks the buffers of rank 0.
  void share_buffers();

  /// Collective. Takes part in the other ranks' next step without a backward pass, and gets their
  /// gradients. Returns false instead if no rank has a step left.
  bool shadow_step();
  /// Collective, after steps that some ranks shadowed without updating. Gives all ranks the state
  /// of one that ran to the end, and clears the gradients of the others.
  void end_join(bool ran_to_the_end);

  enum class Pass : std::uint8_t { Running, Ended };
  /// As `Flows::ready` and `Flows::send_agreed`, for `Sharding::gathers`.
  std::int64_t ready_buckets(Pass pass);
  void send_buckets(std::size_t count);

  [[nodiscard]] const Communicator& comm();
  [[nodiscard]] const std::vector<at::Tensor>& parameters() const { return snapshot_.parameters(); }
  [[nodiscard]] bool is_sharded() const { return options_.sharding != nullptr; }
  /// Whether communication runs beside the computation. Needs `connect`.
  [[nodiscard]] bool overlaps() const;
  [[nodiscard]] Rethrow rethrow() const { return options_.rethrow; }
  /// The communicator of the reducer that has `parameter`, which this connects. Null if none has
  /// it.
  static std::shared_ptr<Communicator> comm_of(const at::Tensor& parameter);

 private:
  void before_gradient(std::size_t parameter, const at::Tensor& gradient) override;
  void after_gradient(std::size_t parameter) override;
  void finish_backward() override;
  void abort_backward(Clearing clearing) noexcept override;

  void take_over();
  [[nodiscard]] bool gathers() const { return options_.sharding && options_.sharding->gathers(); }
  void check_not_retired() const;
  void start_flow();
  void broadcast(const std::vector<at::Tensor>& tensors, int root);
  void end_pass();
  /// As `close`.
  bool step_without_a_pass();
  void enter_pass(Forward forward);
  void inspect_model();
  [[nodiscard]] GradientFlow::Pace pace() const;
  [[nodiscard]] StepSummary blank_summary(std::size_t parameters) const;
  StepSummary exchange();
  /// Returns whether any rank was running.
  bool close();
  void refuse_bad_step(const StepSummary& result) const;
  void adopt_changed_model(const StepSummary& result);
  void broadcast_buffers(const StepSummary& result);
  void drop_step(Clearing clearing = Clearing::Now);

  /// Not `enable_shared_from_this`, with which pybind11 would ignore the binding's own deleter.
  std::weak_ptr<Reducer> self_;
  const Origin origin_;
  const std::unique_ptr<Model> model_;
  const ReducerOptions options_;
  ParameterSnapshot snapshot_;
  Parent parent_;
  /// This and `flow_` are set by `connect`.
  std::shared_ptr<Communicator> comm_;
  bool cpu_overlap_pays_ = false;
  std::optional<Flows> flow_;
  /// Of the sharding that `flow_` follows.
  std::uint64_t edition_ = 0;
  std::optional<GradientHooks> hooks_;
  std::optional<Enrolment> enrolment_;
  Weighting weighting_;
  /// Set by `connect`, unless the check is off or there is one rank.
  std::optional<DriftCheck> drift_;
  std::optional<FiniteCheck> finite_;
  BucketHook bucket_hook_;
  std::function<void()> before_step_;
  bool sync_ = true;
  bool counts_samples_ = false;

  /// For the pass in progress, whose hooks autograd may run on several threads.
  std::recursive_mutex mutex_;
  bool in_pass_ = false;
  /// Whether this rank still has batches of its own.
  bool running_ = true;
  std::vector<at::Tensor> buffers_;
};

}  // namespace isograd
