#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "comm/coalesced.h"
#include "device/streams.h"
#include "gradients/arrivals.h"
#include "gradients/flow.h"
#include "gradients/sharded_gradient.h"

namespace isograd {

/// As `GradientFlow`, for gradients that end up with their owners alone.
///
/// A bucket is only a list of parameters, whose whole gradients are dropped once it has left. Early
/// buckets leave during backward whether or not that overlaps, because that is what saves memory.
/// Whatever else a rank has accumulated is sent after the ballot.
class ShardedFlow {
 public:
  using Pace = GradientFlow::Pace;

  ShardedFlow(std::vector<at::Tensor> parameters, std::vector<ShardSpec> specs,
              std::shared_ptr<Communicator> comm, const GradientFlow::Options& options);

  void begin_pass(Pace pace);
  void open(StepSummary opening, Divisor divisor);
  void before_gradient(std::size_t parameter, const at::Tensor& gradient);
  void after_gradient(std::size_t parameter);
  void include_all();
  void clear_stale();

  /// How many early buckets have left or are full.
  [[nodiscard]] std::size_t ready() const;
  /// Sends up to `count` early buckets. It may block, so all ranks must be about to send as many.
  void flush(std::size_t count = SIZE_MAX);
  void flush_blanks();
  void vote(StepSummary& summary) const;
  void complete(const StepSummary& result, double divisor);
  void abort(Clearing clearing);

  [[nodiscard]] bool has_early_buckets() const { return !early_.empty(); }

 private:
  struct Entry {
    at::Tensor parameter;
    ShardSpec spec;
    /// That of the last placeholder, whose memory the next one reuses if nothing else holds it.
    c10::Storage storage;
    /// Set from a pass's first use on. It becomes `.grad` only once some rank has a gradient.
    at::Tensor placeholder;
    /// Whether a pass has added to the gradient since the last step.
    bool fresh = false;
    /// The early bucket that it is in, and whether that waits for it in this pass.
    std::optional<std::size_t> bucket;
    bool awaited = false;
    /// How many steps have shown that it should not have been in an early bucket.
    int misses = 0;
    /// Whether a step has shown its place in the order of the gradients.
    bool placed = false;
  };
  /// The ranges that a bucket's reduction writes, which are undefined where they need no adding.
  using Landing = std::vector<std::pair<std::size_t, at::Tensor>>;

  ShardedGradient& attach(std::size_t parameter);
  ShardBatch ship(const BucketPlan& bucket, Landing& landing);
  void land(const Landing& landing, double divisor);
  void reduce(const BucketPlan& bucket, const std::shared_ptr<const double>& divisor);
  void start(const BucketPlan& bucket);
  void finish_oldest();
  void send_full_buckets();
  void update_plan(const StepSummary& result);
  [[nodiscard]] Plan plan_for(const std::vector<std::size_t>& parameters) const;
  void set_early(const std::vector<std::size_t>& parameters);
  void clear_gradients();
  void end_step();

  const std::shared_ptr<Communicator> comm_;
  const GradientFlow::Options options_;
  std::vector<Entry> entries_;
  /// The parameters in the order in which their gradients arrive, and those of it that are regular.
  std::vector<std::size_t> order_;
  std::vector<std::size_t> regular_;
  std::vector<BucketPlan> early_;
  /// Set if a parameter is on an accelerator.
  std::optional<StreamSet> streams_;

  Pace pace_ = Pace::AsTheyFill;
  Arrivals arrivals_;
  /// For each early bucket, how many gradients it waits for.
  std::vector<std::size_t> missing_;
  std::size_t sent_ = 0;
  std::deque<std::pair<ShardWork, Landing>> in_flight_;
  /// Whether this pass still waits for its buckets.
  bool patient_ = true;
  bool clearing_due_ = false;
  /// Set from `open` on. The communicator's thread writes it before any early bucket leaves.
  std::shared_ptr<double> early_divisor_;
};

}  // namespace isograd
