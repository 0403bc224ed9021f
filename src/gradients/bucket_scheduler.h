#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "gradients/backward.h"
#include "gradients/gradient_pool.h"
#include "gradients/strategy.h"
#include "gradients/weighting.h"

namespace isograd {

/// When the early buckets of a pass are sent: each as soon as it is full, or only by `flush`.
enum class SendTiming : std::uint8_t { WhenFull, OnFlush };

/// Takes one model's gradients through a step: into buckets, across the ranks, and back. It keeps
/// the plan and sends the buckets in its order, which is the same on all ranks.
///
///     begin_pass, (before_gradient, after_gradient)...     any number of times
///     begin_sync, (before_gradient, after_gradient)...     early buckets are sent as they fill
///     flush, summarize, <the summary's all-reduce>, commit       or `send_anything` and `abort`
class BucketScheduler {
 public:
  /// Local. `state` has its members up to `finite`, and `gradients` with their `shards`. `expected`
  /// is the same on all ranks, and says which sharded gradients the first step will probably have.
  BucketScheduler(BucketState state, std::int64_t bucket_bytes, const std::vector<bool>& expected);
  BucketScheduler(const BucketScheduler&) = delete;
  BucketScheduler& operator=(const BucketScheduler&) = delete;

  [[nodiscard]] const BucketState& state() const { return state_; }
  /// No bucket is early from here on, so that the hook sees each gradient once, and complete.
  void set_hook(BucketHook hook);
  /// Says that the plan no longer fits the model. From here on gradients stay outside the buckets,
  /// for the next scheduler to adopt, and the early buckets are sent with zeros.
  void mark_outdated() { is_outdated_ = true; }
  [[nodiscard]] bool is_outdated() const { return is_outdated_; }
  /// Makes every gradient that exists a part of this step.
  void adopt_gradients();
  /// Clears the gradients that are not a part of this step.
  void clear_stale_gradients();

  void begin_pass(SendTiming timing);
  /// Lets the early buckets be sent, after an all-reduce of `summary` that gives their divisor.
  void begin_sync(StepSummary summary, Divisor divisor);
  void before_gradient(std::size_t parameter, const at::Tensor& gradient);
  void after_gradient(std::size_t parameter);
  void end_pass() { pool_->close(); }

  /// How many early buckets, from the first on, have been sent or are full.
  [[nodiscard]] std::size_t ready() const;
  /// Sends the early buckets before `end`. It may block, so all ranks must be about to send them.
  void flush(std::size_t end = SIZE_MAX);
  void summarize(StepSummary& summary) const;
  /// Collective. Leaves the reduced gradients in the parameters, and updates the plan.
  void commit(const StepSummary& summary, double divisor);

  /// For an abort: sends the remaining early buckets with any values, and does not block.
  void send_anything();
  /// Local. Ends the step, and clears all gradients. Buckets may still be in flight.
  void abort(Clearing clearing);

 private:
  [[nodiscard]] ReductionStrategy& strategy_of_parameter(std::size_t parameter) const;
  [[nodiscard]] ReductionStrategy& strategy_of_bucket(std::size_t bucket) const;
  /// Whether an outdated scheduler leaves the gradient alone. A sharded one still needs its hooks.
  [[nodiscard]] bool ignores(std::size_t parameter) const;
  void send_next(ReductionStrategy::Peers peers);
  void update_plan(const StepSummary& summary);
  void apply_plan();
  void clear_gradients();
  void end_step();

  BucketState state_;
  const std::int64_t bucket_bytes_;
  BucketPlanner planner_;
  /// Always set.
  std::optional<GradientPool> pool_;
  /// All-reduce and reduce-scatter.
  const std::array<std::unique_ptr<ReductionStrategy>, 2> strategies_;
  bool is_outdated_ = false;
  /// Whether an abort has left the gradients for the next pass to clear.
  bool must_clear_ = false;

  SendTiming timing_ = SendTiming::WhenFull;
  /// Which parameters their buckets wait for in this pass, and for how many each bucket waits.
  std::vector<bool> awaited_;
  std::vector<std::size_t> missing_;
  /// How many parameters this pass has reached, and how many came before each one.
  std::int32_t reached_ = 0;
  std::vector<std::int32_t> positions_;
};

}  // namespace isograd
