#include "gradients/bucket.h"

#include <ATen/Parallel.h>

#include <cstring>

#include "comm/channel.h"

namespace isograd {
namespace {

/// Above this size LibTorch's copy uses several threads, and its overhead no longer matters.
constexpr std::size_t kParallelCopyBytes = std::size_t{256} << 10;

void release_flat(void* flat) {
  delete static_cast<c10::Storage*>(flat);
}

}  // namespace

const at::Tensor& Bucket::flat() {
  if (!flat_.defined()) {
    flat_ = channel_->allocate(plan_.count, plan_.dtype).zero_();
    storages_.resize(plan_.slots.size());
  }
  return flat_;
}

void* Bucket::address(std::size_t slot) const {
  return static_cast<std::byte*>(flat_.data_ptr()) + (plan_.slots[slot].offset * flat_.itemsize());
}

at::Tensor Bucket::view(std::size_t slot, const at::Tensor& parameter) {
  const c10::Storage& whole = flat().storage();
  c10::Storage& storage = storages_[slot];
  // Calls such as share_memory_ give a storage other memory.
  if (!storage || storage.data() != address(slot)) {
    storage = c10::Storage(
        c10::Storage::use_byte_size_t(), plan_.slots[slot].count * flat_.itemsize(),
        c10::DataPtr(address(slot), new c10::Storage(whole), &release_flat, flat_.device()));
  }
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), flat_.key_set(),
                                                       flat_.dtype());
  if (parameter.is_non_overlapping_and_dense()) {
    view.unsafeGetTensorImpl()->set_sizes_and_strides(parameter.sizes(), parameter.strides());
  } else {
    view.unsafeGetTensorImpl()->set_sizes_contiguous(parameter.sizes());
  }
  return view;
}

bool Bucket::holds(std::size_t slot, const at::Tensor& parameter,
                   const at::Tensor& gradient) const {
  return flat_.defined() && is_view(gradient) &&
         gradient.storage().unsafeGetStorageImpl() == storages_[slot].unsafeGetStorageImpl() &&
         (parameter.is_non_overlapping_and_dense() ? gradient.strides() == parameter.strides()
                                                   : gradient.is_contiguous());
}

bool Bucket::is_referenced(std::size_t slot) const {
  return flat_.defined() && storages_[slot].use_count() > 1;
}

void Bucket::abandon() {
  flat_.reset();
  storages_.clear();
}

bool Bucket::is_view(const at::Tensor& gradient) {
  return gradient.defined() && gradient.has_storage() &&
         gradient.storage().data_ptr().get_deleter() == &release_flat;
}

void copy_values(const at::Tensor& to, const at::Tensor& from) {
  if (from.layout() != at::kStrided || from._is_zerotensor()) {
    alias_of(to).zero_().add_(from.detach());
  } else if (to.strides() == from.strides() && to.is_non_overlapping_and_dense() &&
             to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
             to.is_neg() == from.is_neg() && to.numel() > 0 &&
             (to.nbytes() < kParallelCopyBytes || at::get_num_threads() == 1)) {
    std::memmove(to.data_ptr(), from.const_data_ptr(), to.nbytes());
  } else {
    alias_of(to).copy_(alias_of(from));
  }
}

}  // namespace isograd
