#pragma once

// What isograd needs of a tensor's `TensorImpl`: its identity, its version counter, its dispatch
// keys, and a way to make one without the dispatcher.

#include <ATen/core/Tensor.h>

#include <ATen/core/LegacyTypeDispatch.h>

#include <cstdint>

namespace isograd {

/// Identifies a tensor for as long as it lives. `set_data` keeps the identity; a view or a detached
/// tensor has another.
using TensorId = const c10::TensorImpl*;

inline TensorId id_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl();
}

/// The key of a parameter's state in LibTorch's optimizers.
inline void* state_key_of(const at::Tensor& parameter) {
  return parameter.unsafeGetTensorImpl();
}

/// Refers to a tensor without keeping its memory alive. No later tensor can be mistaken for it.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor = {}) : impl_(tensor.getIntrusivePtr()) {}

  [[nodiscard]] bool refers_to(const at::Tensor& tensor) const {
    return impl_._unsafe_get_target() == id_of(tensor);
  }
  /// Undefined once the tensor has been destroyed.
  [[nodiscard]] at::Tensor lock() const { return at::Tensor(impl_.lock()); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
};

/// A contiguous tensor on `storage`, from its element `offset` on. It has a version counter of its
/// own, and only the dtype and the device of `options`. Nothing checks that it fits the storage.
inline at::Tensor tensor_on(c10::Storage storage, const at::TensorOptions& options,
                            at::IntArrayRef sizes, std::int64_t offset = 0,
                            c10::DispatchKeySet extra_keys = {}) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), extra_keys.add(options.computeDispatchKey()), options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
  return tensor;
}

/// As `tensor_on`, with any strides.
inline at::Tensor strided_tensor_on(c10::Storage storage, const at::TensorOptions& options,
                                    at::IntArrayRef sizes, at::IntArrayRef strides,
                                    std::int64_t offset = 0) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(options.computeDispatchKey()), options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

/// Counts the in-place changes that autograd sees. A copy of it stays shared with the tensor, and
/// does not keep the tensor alive.
using VersionCounter = c10::VariableVersion;

inline VersionCounter version_counter_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

/// Tells autograd that `tensor` has been changed in place.
inline void bump_version(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
}

/// While this lives, the thread's operators record no graph and bump no version counter.
using UntrackedGuard = at::AutoDispatchBelowADInplaceOrView;

/// Gives `to` the flags with which `from` conjugates or negates the values in its memory.
inline void copy_conj_and_neg(const at::Tensor& to, const at::Tensor& from) {
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

/// Whether Python handles the tensor's operators, through `__torch_dispatch__`.
inline bool is_python_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

/// Whether it is one of autograd's tensors of zeros that have no memory.
inline bool is_zero_tensor(const at::Tensor& tensor) {
  return tensor._is_zerotensor();
}

}  // namespace isograd
