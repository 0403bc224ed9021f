// The strategy for sharded gradients. A bucket has no memory: it is a list of parameters, whose
// whole gradients are read where they lie and freed once it has been sent.

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <isograd/error.h>

#include <deque>

#include "comm/coalesced.h"
#include "comm/transients.h"
#include "compat/tensor.h"
#include "device/tensors.h"
#include "gradients/finite.h"
#include "gradients/sharded_gradient.h"
#include "gradients/strategy.h"

namespace isograd {
namespace {

constexpr const char* kShardedReduction = "the reduction of sharded gradients in backward()";
constexpr const char* kOtherOptimizer =
    "A gradient was sharded for another optimizer. Call zero_grad first.";

/// Backward waits for its buckets, or whole gradients would pile up. It waits only this long,
/// because another rank may need this one in another collective before it sends its own bucket.
constexpr Milliseconds kLongestWait{500};
/// With overlap, how many buckets may be in flight while backward goes on.
constexpr std::size_t kOverlapDepth = 2;

class ReduceScatter final : public ReductionStrategy {
 public:
  explicit ReduceScatter(BucketState& state)
      : state_(state),
        outsize_(outsize_threshold(state.model_bytes())),
        placeholders_(state.parameters.size()) {}

  void begin_pass() override {
    has_timed_out_ = false;
    drop_placeholders();
    if (!has_adopted_) {
      adopt_older_gradients();
      has_adopted_ = true;
    }
  }

  // Autograd accumulates into the whole local gradient, which is `.grad` between these two calls.
  void before_gradient(std::size_t parameter, const at::Tensor& gradient) override {
    if (gradient.defined()) {
      at::Tensor local = std::exchange(gradient_of(parameter).local, {});
      if (local.defined() && has_streams(local.device()) && state_.streams->join()) {
        record_stream(local);
      }
      if (local.defined() && gradient.has_storage() && !is_python_subclass(gradient)) {
        note_transients(std::span(&gradient, 1));  // It is freed once it has been added.
      }
      // Gradients that wait to be sent are added up in no less precision than they are sent in.
      if (local.defined() && state_.reduce_dtype) {
        local = local.to(c10::promoteTypes(local.scalar_type(), state_.bucket_dtype(parameter)));
      }
      state_.parameters[parameter].mutable_grad() = std::move(local);
    }
  }

  void after_gradient(std::size_t parameter) override {
    const at::Tensor& placeholder = placeholders_[parameter].tensor;
    at::Tensor& current = state_.parameters[parameter].mutable_grad();
    if (placeholder.defined() && current.defined() && !current.is_same(placeholder)) {
      gradient_of(parameter).local = std::exchange(current, placeholder);
    }
    if (has_streams(state_.parameters[parameter].device())) {
      state_.streams->add();
    }
  }

  void adopt(std::size_t parameter) override { gradient_of(parameter); }

  void send(std::size_t bucket, Peers peers) override {
    const BucketPlan& plan = state_.plan.buckets[bucket];
    // On a device the two ways count their calls differently, and all ranks must count alike.
    if (peers == Peers::Sending && !state_.overlap && plan.device.is_cpu()) {
      reduce_now(plan, [](std::size_t) { return true; }, state_.early_divisor.get());
      return;
    }
    auto [batch, results] = prepare(plan, [](std::size_t) { return true; });
    in_flight_.emplace_back(
        CoalescedWork::reduce_scatter(*state_.shard_comm(), kShardedReduction, std::move(batch),
                                      state_.early_shard_divisor),
        std::move(results));
  }

  void limit_in_flight(Peers peers) override {
    const bool may_block = peers == Peers::Sending;
    // Without overlap, sleeping here gives this thread's core to the communicator's thread.
    while (in_flight_.size() > (state_.overlap || may_block ? kOverlapDepth : 0)) {
      if (!may_block && !in_flight_.front().first.settle(
                            Deadline(has_timed_out_ ? Milliseconds(0) : kLongestWait))) {
        has_timed_out_ = true;
        return;
      }
      finish_oldest();
    }
  }

  void send_zeros(std::size_t bucket) override {
    const BucketPlan& plan = state_.plan.buckets[bucket];
    ShardBatch zeros{plan.dtype, plan.device};
    for (const BucketPlan::Slot& slot : plan.slots) {
      zeros.shards.push_back({.spec = *state_.gradients[slot.parameter].shards});
    }
    CoalescedWork::reduce_scatter(*state_.shard_comm(), kShardedReduction, std::move(zeros),
                                  state_.early_shard_divisor);
  }

  void summarize(std::size_t parameter, StepSummary& summary) const override {
    if (const ShardedGradient* gradient =
            ShardedGradient::of(state_.parameters[parameter].grad())) {
      const bool unsent = gradient->local.defined();
      summary.set(parameter, GradientFlag::Used, state_.gradients[parameter].is_fresh || unsent);
      summary.set(parameter, GradientFlag::Dense);
      summary.set(parameter, GradientFlag::Late, unsent);
    }
  }

  void begin_commit() override {
    while (!in_flight_.empty()) {
      finish_oldest();
    }
  }

  void finish_early(std::size_t bucket, const StepSummary& summary, double divisor) override {
    const auto is_late = [&](std::size_t parameter) {
      return summary.any(parameter, GradientFlag::Late);
    };
    reduce_now(state_.plan.buckets[bucket], is_late, &divisor);
  }

  void reduce(std::size_t bucket, const std::vector<bool>& due, double divisor) override {
    reduce_now(
        state_.plan.buckets[bucket], [&](std::size_t parameter) { return due[parameter]; },
        &divisor);
  }

  void end_commit(const StepSummary& summary, double divisor) override {
    std::vector<at::Tensor> with_copies;
    for (std::size_t parameter = 0; parameter < placeholders_.size(); ++parameter) {
      if (state_.gradients[parameter].shards && summary.any(parameter, GradientFlag::Used)) {
        gradient_of(parameter).reweigh(divisor);
        state_.parameters[parameter].mutable_grad() = placeholders_[parameter].tensor;
        if (state_.hybrid) {
          with_copies.push_back(gradient_of(parameter).own());
        }
      }
    }
    if (state_.hybrid) {
      average_copies(*state_.hybrid->copies, with_copies);
    }
    drop_placeholders();
  }

  void abort() override {
    in_flight_.clear();
    // Buckets in flight may still write to the ranges, so their memory is not reused.
    placeholders_.assign(placeholders_.size(), {});
  }

 private:
  struct Placeholder {
    /// Set from a pass's first use on. It becomes `.grad` only once some rank has a gradient.
    at::Tensor tensor;
    /// The last placeholder's, which the next one reuses if nothing else holds it. An outsize
    /// parameter has none.
    c10::Storage storage;
  };
  /// Each parameter of a reduction, and the range to add to its gradient afterwards. That range is
  /// undefined if the reduction writes straight into the gradient.
  using Results = std::vector<std::pair<std::size_t, at::Tensor>>;

  /// Finds or makes the parameter's sharded gradient. An ordinary `.grad` becomes its local part.
  ShardedGradient& gradient_of(std::size_t parameter) {
    auto& [placeholder, storage] = placeholders_[parameter];
    if (placeholder.defined()) {
      return *ShardedGradient::of(placeholder);
    }
    const at::Tensor& tensor = state_.parameters[parameter];
    const ShardSpec& spec = *state_.gradients[parameter].shards;
    if (ShardedGradient* gradient = ShardedGradient::of(tensor.grad())) {
      TORCH_CHECK(gradient->spec() == spec, kOtherOptimizer);
      placeholder = tensor.grad();
      return *gradient;
    }
    if (storage && storage.use_count() == 1) {
      placeholder = ShardedGradient::placeholder(storage, tensor);
    }
    if (!placeholder.defined() || !ShardedGradient::of(placeholder)->suits(tensor)) {
      const c10::Storage created = ShardedGradient::create(tensor, spec, state_.shard_comm());
      placeholder = ShardedGradient::placeholder(created, tensor);
      storage = tensor.nbytes() > outsize_ ? c10::Storage() : created;
    }
    ShardedGradient& gradient = *ShardedGradient::of(placeholder);
    gradient.clear();
    if (tensor.grad().defined()) {
      gradient.local = std::exchange(tensor.mutable_grad(), placeholder);
      state_.gradients[parameter].is_fresh = true;
    }
    return gradient;
  }

  /// Takes over the sharded gradients that an earlier wrapper of the model has left.
  void adopt_older_gradients() {
    for (std::size_t parameter = 0; parameter < placeholders_.size(); ++parameter) {
      const at::Tensor& tensor = state_.parameters[parameter];
      const std::optional<ShardSpec>& spec = state_.gradients[parameter].shards;
      ShardedGradient* gradient = ShardedGradient::of(tensor.grad());
      if (gradient == nullptr) {
        continue;
      }
      if (gradient->spec() == spec) {
        gradient->set_comm(state_.shard_comm());
      } else if (!gradient->is_clear()) {
        throw UsageError(kOtherOptimizer);
      } else {
        // It has been zeroed, and an optimizer tells a gradient of zeros from none.
        tensor.mutable_grad() =
            spec ? ShardedGradient::placeholder(
                       ShardedGradient::create(tensor, *spec, state_.shard_comm()), tensor)
                 : at::zeros(tensor.sizes(), tensor.options().dtype(stored_dtype(tensor)));
      }
    }
  }

  void drop_placeholders() {
    for (Placeholder& placeholder : placeholders_) {
      placeholder.tensor.reset();
    }
  }

  /// Moves the chosen local gradients into a batch.
  std::pair<ShardBatch, Results> prepare(const BucketPlan& bucket, ParameterFilter chosen) {
    const bool on_device = has_streams(bucket.device);
    const bool other_streams = on_device && state_.streams->join();
    ShardBatch batch{bucket.dtype, bucket.device};
    Results results;
    std::vector<at::Tensor> wholes(bucket.slots.size());
    for (std::size_t slot = 0; slot < wholes.size(); ++slot) {
      const std::size_t parameter = bucket.slots[slot].parameter;
      if (!chosen(parameter)) {
        continue;
      }
      ShardedGradient& gradient = gradient_of(parameter);
      if (const at::Tensor local = std::exchange(gradient.local, {}); local.defined()) {
        if (other_streams) {
          record_stream(local);
        }
        wholes[slot] = contiguous_as(local, on_device ? local.scalar_type() : bucket.dtype);
      }
      const at::ScalarType dtype = on_device ? gradient.dtype() : bucket.dtype;
      TensorShard shard{gradient.spec(), wholes[slot], gradient.direct_output(dtype)};
      results.emplace_back(parameter, at::Tensor());
      if (!shard.own.defined()) {
        shard.own = results.back().second =
            at::empty({shard.spec.range(state_.shard_comm()->info().rank).size},
                      at::device(bucket.device).dtype(dtype));
      }
      batch.shards.push_back(std::move(shard));
    }
    if (!on_device) {
      note_transients(wholes);
    } else if (state_.finite != nullptr) {
      state_.finite->see_on_device(bucket, wholes);
    }
    return {std::move(batch), std::move(results)};
  }

  void add_results(const Results& results, double divisor) {
    PairLists additions;
    for (const auto& [parameter, range] : results) {
      ShardedGradient& gradient = gradient_of(parameter);
      gradient.reweigh(divisor);
      gradient.add(range, additions);
    }
    note_transients(c10::fmap(results, [](const auto& result) { return result.second; }));
    for (const PairLists::List& list : additions.take()) {
      at::_foreach_add_(list.targets, list.sources);
    }
  }

  /// `divisor` is read once the communicator's earlier calls, one of which may write it, have
  /// ended.
  void reduce_now(const BucketPlan& bucket, ParameterFilter chosen, const double* divisor) {
    const auto prepared = prepare(bucket, chosen);
    if (!prepared.second.empty()) {
      state_.shard_comm()->run(kShardedReduction, [&](const CallScope& scope) {
        reduce_scatter_coalesced(scope, prepared.first, state_.shard_divisor(*divisor));
      });
      add_results(prepared.second, *divisor);
    }
  }

  void finish_oldest() {
    auto [work, results] = std::move(in_flight_.front());
    in_flight_.pop_front();
    if (state_.streams) {
      state_.streams->join();
    }
    state_.early_divisor_call->wait();
    work.finish();
    add_results(results, *state_.early_divisor);
  }

  BucketState& state_;
  const std::size_t outsize_;
  std::vector<Placeholder> placeholders_;
  std::deque<std::pair<CoalescedWork, Results>> in_flight_;
  /// Whether a wait of this pass has reached `kLongestWait`, after which the pass waits no more.
  bool has_timed_out_ = false;
  bool has_adopted_ = false;
};

}  // namespace

std::unique_ptr<ReductionStrategy> make_reduce_scatter(BucketState& state) {
  return std::make_unique<ReduceScatter>(state);
}

}  // namespace isograd
