#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "comm/shard_spec.h"
#include "device/streams.h"
#include "gradients/bucket.h"
#include "gradients/hybrid.h"
#include "gradients/step_summary.h"

namespace isograd {

class FiniteCheck;

/// Replaces the all-reduce of one bucket: it does its own communication, and leaves its result in
/// `bucket.flat()`. `parameters` are all of the model's, as the bucket's plan numbers them.
using BucketHook = std::function<void(std::size_t index, std::size_t buckets, Bucket& bucket,
                                      const std::vector<at::Tensor>& parameters)>;

/// Chooses parameters by their index.
using ParameterFilter = c10::function_ref<bool(std::size_t)>;

/// What a `BucketScheduler` shares with its strategies.
struct BucketState {
  struct Gradient {
    /// Set if the gradient is reduce-scattered.
    std::optional<ShardSpec> shards;
    /// Its place in the plan, once it has one.
    std::optional<std::size_t> bucket;
    std::size_t slot = 0;
    /// Whether it is part of this step, rather than left over from an earlier one.
    bool is_fresh = false;
    /// How often this pass has reached the parameter.
    int arrivals = 0;
  };

  [[nodiscard]] bool was_sent(std::size_t parameter) const {
    return gradients[parameter].bucket.value_or(sent) < sent;
  }

  [[nodiscard]] at::ScalarType bucket_dtype(std::size_t parameter) const {
    const at::ScalarType own = parameters[parameter].scalar_type();
    return c10::isFloatingType(own) ? reduce_dtype.value_or(own) : own;
  }

  /// Whether the parameter gets a bucket of its own, whose memory can then be its gradient's. The
  /// answer is the same on all ranks.
  [[nodiscard]] bool may_adopt(std::size_t parameter) const {
    // For a smaller one, another call would cost more than a copy.
    constexpr std::size_t kSmallest = std::size_t{256} << 10;
    const at::Tensor& tensor = parameters[parameter];
    return gradient_as_bucket_view && !hook && !gradients[parameter].shards && tensor.is_cpu() &&
           tensor.nbytes() >= kSmallest && bucket_dtype(parameter) == tensor.scalar_type() &&
           comm->reads_in_place();
  }

  [[nodiscard]] std::size_t model_bytes() const {
    std::size_t bytes = 0;
    for (const at::Tensor& parameter : parameters) {
      bytes += parameter.nbytes();
    }
    return bytes;
  }

  /// The ranks among which sharded gradients are divided.
  [[nodiscard]] const std::shared_ptr<Communicator>& shard_comm() const {
    return hybrid ? hybrid->shards : comm;
  }
  /// What the ranks of `shard_comm` divide their sum by, in a step with `divisor`.
  [[nodiscard]] double shard_divisor(double divisor) const {
    return hybrid ? divisor / hybrid->copies->info().size() : divisor;
  }

  std::shared_ptr<Communicator> comm;
  std::optional<HybridRanks> hybrid;
  std::vector<at::Tensor> parameters;
  std::vector<std::string> names;
  bool overlap = false;
  bool gradient_as_bucket_view = true;
  /// If set, the dtype of the buckets of floating-point gradients.
  std::optional<at::ScalarType> reduce_dtype;
  BucketHook hook;
  /// May be null.
  FiniteCheck* finite = nullptr;
  std::vector<Gradient> gradients;
  Plan plan;
  /// How many of the early buckets have been sent in this step.
  std::size_t sent = 0;
  /// What the early buckets are divided by. The communicator's thread writes it before it reduces
  /// any of them. Null until the sync pass.
  std::shared_ptr<double> early_divisor;
  /// The same for `shard_divisor` and the thread of `shard_comm`.
  std::shared_ptr<double> early_shard_divisor;
  /// The call that writes them, if any bucket needs them before the commit.
  CompletionPtr early_divisor_call;
  /// The streams that have worked on gradients. Set if a parameter is on an accelerator.
  std::optional<StreamSet> streams;
};

/// How one kind of bucket is reduced. The `BucketScheduler` decides which bucket and when, and
/// calls a strategy only for its own parameters and buckets, by their indices.
class ReductionStrategy {
 public:
  /// Whether all ranks are known to be sending the same bucket, so that waiting for them is safe.
  enum class Peers : std::uint8_t { Unknown, Sending };

  virtual ~ReductionStrategy() = default;

  virtual void on_new_plan() {}
  virtual void begin_pass() = 0;
  /// Around autograd's accumulation of `gradient`, which may be undefined, into `.grad`.
  virtual void before_gradient(std::size_t parameter, const at::Tensor& gradient) = 0;
  virtual void after_gradient(std::size_t parameter) = 0;
  /// Makes a gradient that was there before this step a part of it.
  virtual void adopt(std::size_t /*parameter*/) {}
  /// The pass has reached each of the bucket's parameters.
  virtual void on_bucket_full(std::size_t /*bucket*/) {}

  /// Starts the reduction of an early bucket.
  virtual void send(std::size_t bucket, Peers peers) = 0;
  /// Follows `send`, and may wait for buckets in flight, to bound their memory.
  virtual void limit_in_flight(Peers /*peers*/) {}
  /// Makes the calls of `send` with zeros. It neither reads nor writes a gradient, then or later.
  virtual void send_zeros(std::size_t bucket) = 0;
  /// The same before an abort, when the values do not matter and memory may be short.
  virtual void send_anything(std::size_t bucket) { send_zeros(bucket); }

  /// Sets the flags `Used`, `Dense` and `Late`.
  virtual void summarize(std::size_t parameter, StepSummary& summary) const = 0;

  /// The commit makes these calls in this order, and each may be collective.
  virtual void begin_commit() = 0;
  /// For each bucket that was sent: delivers its result, and reduces what came too late for it.
  virtual void finish_early(std::size_t bucket, const StepSummary& summary, double divisor) = 0;
  /// For each bucket with a gradient that is still `due`: reduces those gradients.
  virtual void reduce(std::size_t bucket, const std::vector<bool>& due, double divisor) = 0;
  virtual void end_commit(const StepSummary& summary, double divisor) = 0;
  /// Takes the place of the commit, or cuts it short. Buckets may still be in flight.
  virtual void abort() = 0;
};

/// Levels 0 and 1: every rank gets the whole gradient.
std::unique_ptr<ReductionStrategy> make_all_reduce(BucketState& state);
/// Levels 2 and 3: every rank gets its range of the gradient, and frees the rest.
std::unique_ptr<ReductionStrategy> make_reduce_scatter(BucketState& state);

inline constexpr const char* kGradientReduction = "the reduction of gradients in backward()";

}  // namespace isograd
