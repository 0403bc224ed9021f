#include "gradients/gradient_store.h"

#include <algorithm>

namespace isograd {

GradientStore::GradientStore(std::vector<at::Tensor> parameters, const Channel& channel,
                             Storage storage)
    : channel_(channel), storage_(storage) {
  for (at::Tensor& parameter : parameters) {
    entries_.push_back({.parameter = std::move(parameter)});
  }
}

void GradientStore::replan(const Plan& plan) {
  std::vector<Bucket> buckets;
  for (const BucketPlan& wanted : plan.buckets) {
    const std::optional<std::size_t> old = bucket_of(wanted.slots.front().parameter);
    const bool unchanged = old && buckets_[*old].plan() == wanted;
    buckets.push_back(unchanged ? std::move(buckets_[*old]) : Bucket(wanted, channel_));
    for (std::size_t slot = 0; slot < wanted.slots.size(); ++slot) {
      entries_[wanted.slots[slot].parameter].bucket = buckets.size() - 1;
      entries_[wanted.slots[slot].parameter].slot = slot;
    }
  }
  buckets_ = std::move(buckets);
}

std::optional<std::size_t> GradientStore::bucket_of(std::size_t parameter) const {
  return entries_[parameter].bucket;
}

void GradientStore::protect_held_gradients() {
  for (Bucket& bucket : buckets_) {
    const auto& slots = bucket.plan().slots;
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      if (bucket.is_referenced(slot) && !is_resident(slots[slot].parameter)) {
        bucket.abandon();
      }
    }
  }
}

void GradientStore::note_created(std::size_t parameter) {
  entries_[parameter].created = entries_[parameter].parameter.grad().getIntrusivePtr();
}

bool GradientStore::is_resident(std::size_t parameter) const {
  const Entry& entry = entries_[parameter];
  return entry.bucket &&
         buckets_[*entry.bucket].holds(entry.slot, entry.parameter, entry.parameter.grad());
}

at::Tensor GradientStore::slot(std::size_t parameter) {
  const Entry& entry = entries_[parameter];
  return buckets_[entry.bucket.value()].view(entry.slot, entry.parameter);
}

void GradientStore::move_in(std::size_t parameter) {
  Entry& entry = entries_[parameter];
  at::Tensor& gradient = entry.parameter.mutable_grad();
  // A gradient with a graph of its own, or one that the user assigned, must stay what it is.
  if (storage_ == Storage::Copies || !entry.bucket || !gradient.defined() ||
      gradient.layout() != at::kStrided || gradient.requires_grad() ||
      gradient.dtype() != entry.parameter.dtype() || is_resident(parameter)) {
    return;
  }
  if (Bucket::is_view(gradient)) {
    const at::Tensor view = slot(parameter);
    copy_values(view, gradient);
    gradient.set_data(view);
  } else if (gradient.unsafeGetTensorImpl() == entry.created._unsafe_get_target()) {
    at::Tensor view = slot(parameter);
    copy_values(view, gradient);
    gradient = std::move(view);
    entry.created.reset();
  }
}

void GradientStore::pack(std::size_t parameter) {
  move_in(parameter);
  const at::Tensor& gradient = entries_[parameter].parameter.grad();
  if (!gradient.defined()) {
    slot(parameter).zero_();
  } else if (!is_resident(parameter)) {
    copy_values(slot(parameter), gradient);
  }
}

void GradientStore::unpack(std::size_t parameter) {
  at::Tensor& gradient = entries_[parameter].parameter.mutable_grad();
  entries_[parameter].created.reset();
  if (!gradient.defined() || gradient.layout() != at::kStrided) {
    gradient = storage_ == Storage::Copies ? slot(parameter).clone() : slot(parameter);
  } else if (!is_resident(parameter)) {
    copy_values(gradient, slot(parameter));
  }
}

}  // namespace isograd
