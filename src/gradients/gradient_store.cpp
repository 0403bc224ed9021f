#include "gradients/gradient_store.h"

#include <ATen/ops/_foreach_zero.h>

#include <algorithm>

#include "device/batches.h"
#include "gradients/param_layout.h"

namespace isograd {
namespace {

/// By the time that such a bucket is reduced, backward has pushed most of it out of the caches.
constexpr std::size_t kUncachedBucketBytes = std::size_t{8} << 20;

}  // namespace

GradientStore::GradientStore(BucketState& state)
    : state_(state),
      uses_views_(state.gradient_as_bucket_view &&
                  std::ranges::none_of(state.parameters, is_lazy, &at::Tensor::device)),
      created_(state.parameters.size()) {}

void GradientStore::follow_plan() {
  std::vector<Bucket> buckets;
  for (const BucketPlan& wanted : state_.plan.buckets) {
    const std::optional<std::size_t> old = state_.gradients[wanted.slots.front().parameter].bucket;
    const bool unchanged = old && buckets_[*old].plan() == wanted;
    buckets.push_back(unchanged ? std::move(buckets_[*old]) : Bucket(wanted, *state_.comm));
  }
  buckets_ = std::move(buckets);
}

void GradientStore::begin_pass() {
  for (Bucket& bucket : buckets_) {
    const auto& slots = bucket.plan().slots;
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      if ((bucket.has_adopted() || bucket.is_referenced(slot)) &&
          !is_resident(slots[slot].parameter)) {
        bucket.abandon();
      }
    }
  }
}

bool GradientStore::is_resident(std::size_t parameter) const {
  const BucketState::Gradient& place = state_.gradients[parameter];
  const at::Tensor& tensor = state_.parameters[parameter];
  return place.bucket && buckets_[*place.bucket].holds(place.slot, tensor, tensor.grad());
}

at::Tensor GradientStore::slot(std::size_t parameter) {
  const BucketState::Gradient& place = state_.gradients[parameter];
  return buckets_[place.bucket.value()].view(place.slot, state_.parameters[parameter]);
}

void GradientStore::move_in(std::size_t parameter, CopyBatch& copies, std::size_t passing) {
  const std::optional<std::size_t> bucket = state_.gradients[parameter].bucket;
  at::Tensor& gradient = state_.parameters[parameter].mutable_grad();
  // A gradient with a graph of its own, or one that the user assigned, must stay what it is.
  if (!uses_views_ || !bucket || !gradient.defined() || gradient.layout() != at::kStrided ||
      gradient.requires_grad() || gradient.dtype() != state_.parameters[parameter].dtype() ||
      gradient.scalar_type() != state_.bucket_dtype(parameter) || is_resident(parameter)) {
    return;
  }
  if (Bucket::is_view(gradient)) {
    const at::Tensor view = slot(parameter);
    copies.add(view, gradient);
    gradient.set_data(view);
  } else if (created_[parameter].refers_to(gradient)) {
    // The reduction must not change the values of any other tensor.
    const bool adopted = gradient.use_count() == 1 &&
                         gradient.storage().use_count() == 1 + passing &&
                         buckets_[*bucket].adopt(gradient, state_.parameters[parameter]);
    at::Tensor view = slot(parameter);
    if (!adopted) {
      const bool large = buckets_[*bucket].flat().nbytes() >= kUncachedBucketBytes;
      copies.add(view, gradient, large ? NextRead::Late : NextRead::Soon);
    }
    gradient = std::move(view);
    created_[parameter] = WeakTensor();
  }
}

void GradientStore::on_arrival(std::size_t parameter, bool is_new, std::size_t passing) {
  if (is_new) {
    created_[parameter] = WeakTensor(state_.parameters[parameter].grad());
  }
  // On the CPU at once: the gradient is still in cache, and the next one can reuse its memory.
  if (state_.parameters[parameter].is_cpu()) {
    CopyBatch immediate;
    move_in(parameter, immediate, passing);
  }
}

// On an accelerator a bucket's gradients move together, in one multi-tensor kernel.
void GradientStore::on_bucket_full(std::size_t bucket) {
  if (!uses_views_ || !has_streams(buckets_[bucket].plan().device)) {
    return;
  }
  acquire(bucket);
  CopyBatch copies;
  for (const BucketPlan::Slot& slot : buckets_[bucket].plan().slots) {
    move_in(slot.parameter, copies);
  }
  copies.finish();
}

void GradientStore::record_streams(Bucket& bucket) {
  for (const c10::Stream stream : state_.streams->streams()) {
    record_stream(bucket.flat(), stream);
  }
}

void GradientStore::acquire(std::size_t bucket) {
  if (has_streams(buckets_[bucket].plan().device) && state_.streams->join()) {
    record_streams(buckets_[bucket]);
    for (const BucketPlan::Slot& slot : buckets_[bucket].plan().slots) {
      record_stream(state_.parameters[slot.parameter].grad());
    }
  }
}

void GradientStore::acquire_all() {
  if (!state_.streams || !state_.streams->join()) {
    return;
  }
  for (Bucket& bucket : buckets_) {
    if (has_streams(bucket.plan().device) && !bucket.plan().sharded) {
      record_streams(bucket);
    }
  }
  for (const at::Tensor& parameter : state_.parameters) {
    record_stream(parameter.grad());
  }
}

void GradientStore::pack(std::size_t bucket, ParameterFilter chosen) {
  const BucketPlan& plan = buckets_[bucket].plan();
  if (is_lazy(plan.device)) {
    buckets_[bucket].assemble(c10::fmap(plan.slots, [&](const BucketPlan::Slot& slot) {
      return chosen(slot.parameter) ? state_.parameters[slot.parameter].grad() : at::Tensor();
    }));
    return;
  }
  CopyBatch copies;
  std::vector<at::Tensor> blanks;
  for (const auto& [parameter, offset, count] : plan.slots) {
    if (!chosen(parameter) || !state_.parameters[parameter].grad().defined()) {
      blanks.push_back(slot(parameter));
      continue;
    }
    move_in(parameter, copies);
    if (!is_resident(parameter)) {
      copies.add(slot(parameter), state_.parameters[parameter].grad());
    }
  }
  copies.finish();
  if (!blanks.empty()) {
    at::_foreach_zero_(blanks);
  }
}

void GradientStore::unpack(std::size_t bucket, ParameterFilter chosen) {
  CopyBatch copies;
  for (const auto& [parameter, offset, count] : buckets_[bucket].plan().slots) {
    if (!chosen(parameter)) {
      continue;
    }
    at::Tensor& gradient = state_.parameters[parameter].mutable_grad();
    created_[parameter] = WeakTensor();
    if (!gradient.defined() || gradient.layout() != at::kStrided) {
      gradient = slot(parameter).to(stored_dtype(state_.parameters[parameter]),
                                    /*non_blocking=*/false, /*copy=*/!uses_views_);
    } else if (!is_resident(parameter)) {
      copies.add(gradient, slot(parameter));
    }
  }
  copies.finish();
}

}  // namespace isograd
