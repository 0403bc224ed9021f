#include "compat/placeholder.h"

#include "compat/tensor.h"

namespace isograd {
namespace {

constexpr c10::DispatchKey kPlaceholderKey = c10::DispatchKey::DeferredInit;

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace

at::Tensor make_placeholder(c10::Storage sealed, const at::TensorOptions& options,
                            at::IntArrayRef sizes) {
  return tensor_on(std::move(sealed), options, sizes, 0, c10::DispatchKeySet(kPlaceholderKey));
}

void mark_as_placeholder(const at::Tensor& tensor) {
  // `TensorImpl` has a setter only for torch's own keys.
  struct Keys : c10::TensorImpl {
    static auto member() { return &Keys::key_set_; }
  };
  c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*Keys::member();
  keys = keys.add(kPlaceholderKey);
}

c10::impl::ExcludeDispatchKeyGuard without_placeholder_kernels() {
  return {kPlaceholderKey};
}

bool is_placeholder(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(kPlaceholderKey);
}

torch::Library placeholder_kernels() {
  return {torch::Library::IMPL, "aten", kPlaceholderKey, __FILE__, __LINE__};
}

}  // namespace isograd
