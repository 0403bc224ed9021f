#include "gradients/gradient_store.h"

#include <ATen/ops/_foreach_zero.h>

#include <algorithm>

namespace isograd {
namespace {

/// By the time that such a bucket is reduced, backward has pushed most of it out of the caches.
constexpr std::size_t kUncachedBucketBytes = std::size_t{8} << 20;

}  // namespace

GradientStore::GradientStore(std::vector<at::Tensor> parameters, const Communicator& comm,
                             Storage storage)
    : comm_(comm), storage_(storage) {
  for (at::Tensor& parameter : parameters) {
    if (has_streams(parameter.device())) {
      streams_.emplace(parameter.device());
    } else if (is_lazy(parameter.device())) {
      storage_ = Storage::Copies;
    }
    entries_.push_back({.parameter = std::move(parameter)});
  }
}

void GradientStore::replan(const Plan& plan) {
  std::vector<Bucket> buckets;
  for (const BucketPlan& wanted : plan.buckets) {
    const std::optional<std::size_t> old = bucket_of(wanted.slots.front().parameter);
    const bool unchanged = old && buckets_[*old].plan() == wanted;
    buckets.push_back(unchanged ? std::move(buckets_[*old]) : Bucket(wanted, comm_));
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

void GradientStore::move_in(std::size_t parameter, CopyBatch& copies) {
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
    copies.add(view, gradient);
    gradient.set_data(view);
  } else if (gradient.unsafeGetTensorImpl() == entry.created._unsafe_get_target()) {
    at::Tensor view = slot(parameter);
    const bool large = buckets_[*entry.bucket].flat().nbytes() >= kUncachedBucketBytes;
    copies.add(view, gradient, large ? NextRead::Late : NextRead::Soon);
    gradient = std::move(view);
    entry.created.reset();
  }
}

void GradientStore::note_stream(std::size_t parameter) {
  if (streams_ && !entries_[parameter].parameter.is_cpu()) {
    streams_->add();
  }
}

void GradientStore::note_arrival(std::size_t parameter) {
  note_stream(parameter);
  if (entries_[parameter].parameter.is_cpu()) {
    // Now, while it is in cache, and so that the next gradient can reuse its memory.
    CopyBatch at_once;
    move_in(parameter, at_once);
  }
}

void GradientStore::note_filled(std::size_t bucket) {
  if (storage_ == Storage::Copies || !has_streams(buckets_[bucket].plan().device)) {
    return;
  }
  acquire(bucket);
  CopyBatch copies;
  for (const BucketPlan::Slot& slot : buckets_[bucket].plan().slots) {
    move_in(slot.parameter, copies);
  }
  copies.finish();
}

void GradientStore::record_uses(Bucket& bucket) {
  for (const c10::Stream stream : streams_->streams()) {
    record_stream(bucket.flat(), stream);
  }
}

void GradientStore::acquire(std::size_t bucket) {
  if (!has_streams(buckets_[bucket].plan().device) || !streams_->join()) {
    return;
  }
  record_uses(buckets_[bucket]);
  const c10::Stream stream = current_stream(streams_->device());
  for (const BucketPlan::Slot& slot : buckets_[bucket].plan().slots) {
    record_stream(entries_[slot.parameter].parameter.grad(), stream);
  }
}

void GradientStore::acquire_all() {
  if (!streams_ || !streams_->join()) {
    return;
  }
  for (Bucket& bucket : buckets_) {
    if (has_streams(bucket.plan().device)) {
      record_uses(bucket);
    }
  }
  const c10::Stream stream = current_stream(streams_->device());
  for (const Entry& entry : entries_) {
    record_stream(entry.parameter.grad(), stream);
  }
}

void GradientStore::hand_over() {
  if (streams_) {
    streams_->narrow();
  }
}

void GradientStore::pack(std::size_t bucket, Filter chosen) {
  const BucketPlan& plan = buckets_[bucket].plan();
  if (is_lazy(plan.device)) {
    std::vector<at::Tensor> values;
    values.reserve(plan.slots.size());
    for (const auto& [parameter, offset, count] : plan.slots) {
      values.push_back(chosen(parameter) ? entries_[parameter].parameter.grad() : at::Tensor());
    }
    buckets_[bucket].assemble(values);
    return;
  }
  CopyBatch copies;
  std::vector<at::Tensor> blanks;
  for (const auto& [parameter, offset, count] : plan.slots) {
    if (!chosen(parameter) || !entries_[parameter].parameter.grad().defined()) {
      blanks.push_back(slot(parameter));
      continue;
    }
    move_in(parameter, copies);
    if (!is_resident(parameter)) {
      copies.add(slot(parameter), entries_[parameter].parameter.grad());
    }
  }
  copies.finish();
  if (!blanks.empty()) {
    at::_foreach_zero_(blanks);
  }
}

void GradientStore::unpack(std::size_t bucket, Filter chosen) {
  CopyBatch copies;
  for (const auto& [parameter, offset, count] : buckets_[bucket].plan().slots) {
    if (!chosen(parameter)) {
      continue;
    }
    at::Tensor& gradient = entries_[parameter].parameter.mutable_grad();
    entries_[parameter].created.reset();
    if (!gradient.defined() || gradient.layout() != at::kStrided) {
      gradient = storage_ == Storage::Copies ? slot(parameter).clone() : slot(parameter);
    } else if (!is_resident(parameter)) {
      copies.add(gradient, slot(parameter));
    }
  }
  copies.finish();
}

}  // namespace isograd
