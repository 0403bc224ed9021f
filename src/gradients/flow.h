#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "gradients/arrivals.h"
#include "gradients/backward.h"
#include "gradients/gradient_store.h"
#include "gradients/step_summary.h"
#include "gradients/weighting.h"

namespace isograd {

/// Replaces the mean of one bucket: it leaves its result in `bucket.flat()`, and does its own
/// communication. `parameters` are all of the model's, as the bucket's plan numbers them.
using BucketHook = std::function<void(std::size_t index, std::size_t buckets, Bucket& bucket,
                                      const std::vector<at::Tensor>& parameters)>;

/// Starts a count of `opening`, which sets `result` to the divisor before the communicator's next
/// call.
void count_ahead(Communicator& comm, StepSummary opening, Divisor divisor,
                 std::shared_ptr<double> result);

/// Takes one model's gradients through a step: into their buckets, across the ranks, and back.
///
///     begin_pass, (before_gradient, after_gradient)...     any number of times
///     open, (before_gradient, after_gradient)...           early buckets leave as they fill
///     flush, vote, <the ballot is counted>, complete       or abort
///
/// The plan grows from what the ballots show: a parameter gets a slot when it first has a dense
/// gradient, and moves to a bucket that waits for the ballot when it proves irregular.
class GradientFlow {
 public:
  struct Options {
    std::int64_t bucket_bytes = 0;
    bool overlap = false;
    GradientStore::Storage storage = GradientStore::Storage::BucketViews;
  };

  /// When the early buckets of a pass leave.
  enum class Pace : std::uint8_t { AsTheyFill, AtTheFlush };

  GradientFlow(const std::vector<at::Tensor>& parameters, Communicator& comm,
               const Options& options);

  /// No bucket is early from here on, so that the hook sees each once, and whole.
  void set_hook(BucketHook hook);

  void begin_pass(Pace pace);
  /// Lets the early buckets of this pass leave, after a count of `opening` that gives their
  /// divisor.
  void open(StepSummary opening, Divisor divisor);
  void before_gradient(std::size_t parameter, const at::Tensor& gradient);
  void after_gradient(std::size_t parameter);
  /// Counts every gradient that exists as part of this step.
  void include_all();
  /// Clears the gradients that no pass of this step has added to.
  void clear_stale();

  /// Sends the early buckets that have not left. Needs `open`.
  void flush();
  /// As `flush`, but sends zeros, and neither reads nor writes a gradient then or later.
  void flush_blanks();
  /// As `flush_blanks`, before an abort. Short of memory, it sends the buckets as they are.
  void flush_anything();
  void vote(StepSummary& summary) const;
  /// Collective. Leaves the reduced gradients in the parameters.
  void complete(const StepSummary& result, double divisor);
  /// Ends the step, and clears all gradients. Buckets may still be in flight.
  void abort(Clearing clearing);

  [[nodiscard]] bool is_open() const { return early_divisor_ != nullptr; }
  [[nodiscard]] bool has_early_buckets() const { return early_ > 0; }

 private:
  struct State {
    /// Whether a pass has added to the gradient since the last step.
    bool fresh = false;
    bool had_gradient = false;
    /// While a late contribution takes its place in `.grad`, the gradient as it was sent.
    std::optional<at::Tensor> sent;
    /// The values of a resident gradient that its bucket's reduction may have to leave unchanged.
    at::Tensor kept;
  };

  [[nodiscard]] bool has_left(std::size_t parameter) const;
  void send(Bucket& bucket);
  void send_ready_buckets();
  void pack_early(std::size_t bucket);
  void clear_gradients();
  void keep(std::size_t parameter);
  void restore(std::size_t parameter);
  void finish_early(const StepSummary& result, double divisor, std::vector<bool>& due);
  void add_late(std::size_t parameter, double divisor);
  void update_plan(const StepSummary& result);
  void apply_plan();
  void reduce_deferred(const std::vector<bool>& due, double divisor);
  void reduce_sparse(std::size_t parameter, double divisor);
  void end_step();

  std::vector<at::Tensor> parameters_;
  Communicator& comm_;
  Options options_;
  BucketHook hook_;
  GradientStore store_;
  std::vector<PlanEntry> entries_;
  std::size_t early_ = 0;
  std::vector<State> states_;
  Arrivals arrivals_;
  /// For each bucket, how many of its parameters this pass has not reached or is adding to.
  std::vector<std::size_t> missing_;
  Pace pace_ = Pace::AsTheyFill;
  /// Of the early buckets that have left.
  std::vector<CompletionPtr> sent_;
  /// Whether an abort has left the gradients for the next pass to clear.
  bool clearing_due_ = false;
  /// Set from `open` on. The communicator's thread writes it, and is the only one to read it.
  std::shared_ptr<double> early_divisor_;
};

}  // namespace isograd
