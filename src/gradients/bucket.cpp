#include "gradients/bucket.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "comm/communicator.h"
#include "comm/tensor_pool.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "device/streams.h"

namespace isograd {

const at::Tensor& Bucket::flat() {
  if (!flat_.defined()) {
    flat_ = plan_.device.is_cpu()
                ? comm_->allocate(plan_.count, plan_.dtype).zero_()
                : at::zeros({plan_.count}, at::device(plan_.device).dtype(plan_.dtype));
    storages_.resize(is_lazy(plan_.device) ? 0 : plan_.slots.size());
  }
  return flat_;
}

bool Bucket::adopt(const at::Tensor& gradient, const at::Tensor& parameter) {
  if (!plan_.alone || gradient.numel() != plan_.count || gradient.is_conj() || gradient.is_neg() ||
      !parameter.is_non_overlapping_and_dense() || gradient.strides() != parameter.strides() ||
      !is_pooled(gradient) || gradient.storage().nbytes() != gradient.nbytes()) {
    return false;
  }
  flat_ = tensor_on(gradient.storage(), gradient.options(), {plan_.count});
  storages_.assign(1, {});
  has_adopted_ = true;
  return true;
}

void Bucket::assemble(const std::vector<at::Tensor>& values) {
  std::vector<at::Tensor> pieces;
  std::int64_t end = 0;
  const auto pad_to = [&](std::int64_t offset) {
    if (offset > end || pieces.empty()) {
      pieces.push_back(at::zeros({offset - end}, at::device(plan_.device).dtype(plan_.dtype)));
    }
  };
  for (std::size_t slot = 0; slot < values.size(); ++slot) {
    if (values[slot].defined()) {
      pad_to(plan_.slots[slot].offset);
      pieces.push_back(values[slot].reshape({-1}).to(plan_.dtype));
      end = plan_.slots[slot].offset + plan_.slots[slot].count;
    }
  }
  pad_to(plan_.count);
  flat_ = at::cat(pieces);
}

void* Bucket::address(std::size_t slot) const {
  return static_cast<std::byte*>(flat_.data_ptr()) + (plan_.slots[slot].offset * flat_.itemsize());
}

at::Tensor Bucket::view(std::size_t slot, const at::Tensor& parameter) {
  TORCH_CHECK(parameter.numel() == plan_.slots[slot].count,
              "A parameter was resized during a backward pass.");
  if (is_lazy(plan_.device)) {
    const BucketPlan::Slot& place = plan_.slots[slot];
    return flat().narrow(0, place.offset, place.count).reshape(parameter.sizes());
  }
  const c10::Storage& whole = flat().storage();
  c10::Storage& storage = storages_[slot];
  // Calls such as share_memory_ give a storage other memory.
  if (!storage || storage.data() != address(slot)) {
    storage = part_of(whole, address(slot), plan_.slots[slot].count * flat_.itemsize());
  }
  return parameter.is_non_overlapping_and_dense()
             ? strided_tensor_on(storage, flat_.options(), parameter.sizes(), parameter.strides())
             : tensor_on(storage, flat_.options(), parameter.sizes());
}

bool Bucket::holds(std::size_t slot, const at::Tensor& parameter,
                   const at::Tensor& gradient) const {
  return !storages_.empty() && storages_[slot] && is_view(gradient) &&
         gradient.storage().is_alias_of(storages_[slot]) &&
         (parameter.is_non_overlapping_and_dense() ? gradient.strides() == parameter.strides()
                                                   : gradient.is_contiguous());
}

bool Bucket::is_referenced(std::size_t slot) const {
  return !storages_.empty() && storages_[slot].use_count() > 1;
}

void Bucket::abandon() {
  flat_.reset();
  has_adopted_ = false;
  storages_.clear();
}

bool Bucket::is_view(const at::Tensor& gradient) {
  return gradient.defined() && !is_lazy(gradient.device()) && gradient.has_storage() &&
         is_part(gradient.storage());
}

}  // namespace isograd
