// The strategy for whole gradients. A bucket is one flat tensor, which is reduced in place, and in
// which the gradients usually live.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "comm/coalesced.h"
#include "comm/sparse.h"
#include "comm/tensor_pool.h"
#include "gradients/finite.h"
#include "gradients/gradient_store.h"
#include "gradients/param_layout.h"
#include "gradients/strategy.h"

namespace isograd {
namespace {

/// The tensors through which autograd hands a gradient over: the gradient, and its base if it is a
/// view that nothing else has. Autograd may make `.grad` a third tensor on the same storage.
struct Handover {
  static Handover of(const at::Tensor& gradient) {
    if (!gradient.defined() || !is_pooled(gradient)) {
      return {};
    }
    const bool has_own_base = gradient.is_view() && gradient._base().use_count() == 1;
    return {gradient.storage().data(), has_own_base ? 2U : 1U};
  }
  [[nodiscard]] std::size_t tensors_on(const at::Tensor& stored) const {
    return tensors > 0 && stored.defined() && is_pooled(stored) && stored.storage().data() == memory
               ? tensors
               : 0;
  }

  const void* memory = nullptr;
  std::size_t tensors = 0;
};

class AllReduce final : public ReductionStrategy {
 public:
  explicit AllReduce(BucketState& state)
      : state_(state), store_(state), extras_(state.parameters.size()) {}

  void on_new_plan() override { store_.follow_plan(); }
  void begin_pass() override { store_.begin_pass(); }

  void before_gradient(std::size_t parameter, const at::Tensor& gradient) override {
    Extra& extra = extras_[parameter];
    const BucketState::Gradient& own = state_.gradients[parameter];
    at::Tensor& current = state_.parameters[parameter].mutable_grad();
    if (state_.was_sent(parameter)) {
      if (gradient.defined() && !extra.sent) {
        extra.sent = std::exchange(current, at::Tensor());
      }
    } else if (own.bucket && own.arrivals > 0) {
      // Another stream may still be moving the first contribution into the bucket.
      store_.acquire(*own.bucket);
    }
    extra.had_gradient = current.defined();
    extra.incoming = state_.may_adopt(parameter) ? Handover::of(gradient) : Handover();
  }

  void after_gradient(std::size_t parameter) override {
    // A parameter that is gathered in a `param_dtype` will have its own dtype back, and so must its
    // gradient.
    if (const at::Tensor& tensor = state_.parameters[parameter];
        state_.reduce_dtype && tensor.grad().defined() &&
        tensor.scalar_type() != stored_dtype(tensor)) {
      tensor.mutable_grad() = tensor.grad().to(stored_dtype(tensor));
    }
    if (state_.streams && !state_.parameters[parameter].is_cpu()) {
      state_.streams->add();
    }
    if (!state_.was_sent(parameter)) {
      const Extra& extra = extras_[parameter];
      store_.on_arrival(parameter, /*is_new=*/!extra.had_gradient,
                        extra.incoming.tensors_on(state_.parameters[parameter].grad()));
    }
  }

  void on_bucket_full(std::size_t bucket) override { store_.on_bucket_full(bucket); }

  void send(std::size_t bucket, Peers /*peers*/) override {
    store_.acquire(bucket);
    store_.pack(bucket, [](std::size_t) { return true; });
    look_for_non_finite(bucket, [&](std::size_t each) { return state_.gradients[each].is_fresh; });
    // No rank may turn out to have used these, and then they must stay as they are.
    back_up(bucket, [&](std::size_t parameter) { return !state_.gradients[parameter].is_fresh; });
    start(store_.bucket(bucket));
  }

  void send_zeros(std::size_t bucket) override {
    Bucket zeros(state_.plan.buckets[bucket], *state_.comm);
    start(zeros);
  }

  void send_anything(std::size_t bucket) override {
    try {
      send_zeros(bucket);
    } catch (const c10::OutOfMemoryError&) {
      store_.acquire_all();
      start(store_.bucket(bucket));
    }
  }

  void summarize(std::size_t parameter, StepSummary& summary) const override {
    const at::Tensor& gradient = state_.parameters[parameter].grad();
    const bool late = extras_[parameter].sent.has_value();
    summary.set(parameter, GradientFlag::Used,
                state_.gradients[parameter].is_fresh && gradient.defined());
    summary.set(parameter, GradientFlag::Dense,
                late || (gradient.defined() && !gradient.is_sparse()));
    summary.set(parameter, GradientFlag::Late, late);
  }

  void begin_commit() override {
    store_.acquire_all();
    for (CoalescedWork& work : std::exchange(in_flight_, {})) {
      work.finish();
    }
  }

  void finish_early(std::size_t bucket, const StepSummary& summary, double divisor) override {
    for (const BucketPlan::Slot& slot : state_.plan.buckets[bucket].slots) {
      if (summary.any(slot.parameter, GradientFlag::Late)) {
        add_late(slot.parameter, divisor);
      }
    }
    deliver(bucket, [&](std::size_t parameter) { return summary.needs_bucket(parameter); });
  }

  void reduce(std::size_t bucket, const std::vector<bool>& due, double divisor) override {
    const auto is_due = [&](std::size_t parameter) { return due[parameter]; };
    back_up(bucket, [&](std::size_t parameter) { return !due[parameter]; });
    store_.pack(bucket, is_due);
    look_for_non_finite(bucket, is_due);
    if (state_.hook) {
      state_.hook(bucket, state_.plan.buckets.size(), store_.bucket(bucket), state_.parameters);
    } else if (state_.comm->info().size() > 1 || divisor != 1) {
      average(store_.bucket(bucket).flat(), divisor);
    }
    deliver(bucket, is_due);
  }

  void end_commit(const StepSummary& summary, double divisor) override {
    for (std::size_t parameter = 0; parameter < extras_.size(); ++parameter) {
      if (summary.any(parameter, GradientFlag::Used) &&
          !summary.any(parameter, GradientFlag::Dense)) {
        reduce_sparse(state_.parameters[parameter], divisor);
      }
    }
    std::ranges::fill(extras_, Extra());
  }

  void abort() override {
    in_flight_.clear();
    // Their reductions may still write to the buckets that were sent.
    for (std::size_t bucket = 0; bucket < state_.sent; ++bucket) {
      store_.bucket(bucket).abandon();
    }
    std::ranges::fill(extras_, Extra());
  }

 private:
  struct Extra {
    /// Whether there was a `.grad` before autograd's last accumulation.
    bool had_gradient = false;
    Handover incoming;
    /// The gradient as it was sent, while a late contribution takes its place in `.grad`.
    std::optional<at::Tensor> sent;
    /// The values of a gradient that lives in its bucket, whose reduction overwrites them.
    at::Tensor backup;
  };

  void start(Bucket& bucket) {
    in_flight_.push_back(CoalescedWork::all_reduce(*state_.comm, kGradientReduction, bucket.flat(),
                                                   state_.early_divisor));
  }

  void average(const at::Tensor& tensor, double divisor) const {
    state_.comm->run(kGradientReduction, [&](const CallScope& scope) {
      all_reduce_and_divide(scope, tensor, divisor);
    });
  }

  void look_for_non_finite(std::size_t bucket, ParameterFilter chosen) const {
    if (const BucketPlan& plan = state_.plan.buckets[bucket];
        state_.finite != nullptr && has_streams(plan.device)) {
      state_.finite->see_on_device(
          plan, c10::fmap(plan.slots, [&](const BucketPlan::Slot& slot) {
            return chosen(slot.parameter) ? state_.parameters[slot.parameter].grad() : at::Tensor();
          }));
    }
  }

  void back_up(std::size_t bucket, ParameterFilter chosen) {
    for (const auto& [parameter, offset, count] : state_.plan.buckets[bucket].slots) {
      if (chosen(parameter) && store_.is_resident(parameter)) {
        extras_[parameter].backup = state_.parameters[parameter].grad().clone();
      }
    }
  }

  /// Gives the `reduced` parameters their results, and the others their backups.
  void deliver(std::size_t bucket, ParameterFilter reduced) {
    store_.unpack(bucket, reduced);
    for (const auto& [parameter, offset, count] : state_.plan.buckets[bucket].slots) {
      const at::Tensor backup = std::exchange(extras_[parameter].backup, {});
      if (backup.defined() && !reduced(parameter)) {
        record_stream(backup);
        copy_values(store_.slot(parameter), backup);
      }
    }
  }

  void add_late(std::size_t parameter, double divisor) {
    const at::Tensor late = at::zeros_like(store_.slot(parameter));
    if (const auto& sent = extras_[parameter].sent) {
      copy_values(late, std::exchange(state_.parameters[parameter].mutable_grad(), *sent));
      store_.acquire(*state_.gradients[parameter].bucket);
    }
    average(late, divisor);
    store_.slot(parameter).add_(late);
  }

  void reduce_sparse(const at::Tensor& parameter, double divisor) const {
    at::Tensor& gradient = parameter.mutable_grad();
    const at::Tensor own =
        gradient.defined() ? gradient
                           : at::empty(parameter.sizes(), parameter.options().layout(at::kSparse));
    state_.comm->run(kGradientReduction, [&](const CallScope& scope) {
      gradient = all_reduce_sparse(scope, own, divisor);
    });
  }

  BucketState& state_;
  GradientStore store_;
  std::vector<Extra> extras_;
  std::vector<CoalescedWork> in_flight_;
};

}  // namespace

std::unique_ptr<ReductionStrategy> make_all_reduce(BucketState& state) {
  return std::make_unique<AllReduce>(state);
}

}  // namespace isograd
