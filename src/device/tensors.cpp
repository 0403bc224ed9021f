#include "device/tensors.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <isograd/error.h>

#include <cstring>

#include "base/text.h"
#include "compat/tensor.h"
#include "device/bytes.h"
#include "device/streams.h"

namespace isograd {
namespace {

/// Above this size LibTorch's copy uses several threads, and its overhead no longer matters.
constexpr std::size_t kParallelCopyBytes = std::size_t{256} << 10;

bool has_elements_in_memory(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !is_zero_tensor(tensor);
}

}  // namespace

at::Tensor alias_of(const at::Tensor& tensor) {
  if (!tensor.defined() || is_lazy(tensor.device())) {
    return tensor;
  }
  at::Tensor alias = strided_tensor_on(tensor.storage(), tensor.options(), tensor.sizes(),
                                       tensor.strides(), tensor.storage_offset());
  copy_conj_and_neg(alias, tensor);
  return alias;
}

at::Tensor flat_view(const at::Tensor& tensor, std::int64_t begin, at::IntArrayRef sizes) {
  if (const std::int64_t end = begin + c10::multiply_integers(sizes);
      begin < 0 || end > tensor.numel()) {
    throw UsageError(text("A tensor has ", tensor.numel(), " elements, but had at least ", end,
                          " before. It was resized while isograd was using it."));
  }
  return tensor_on(tensor.storage(), tensor.options(), sizes, tensor.storage_offset() + begin);
}

bool is_contiguous(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor contiguous_copy(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options()).copy_(alias_of(tensor));
}

at::Tensor contiguous(const at::Tensor& tensor) {
  return is_contiguous(tensor) ? tensor : contiguous_copy(tensor);
}

at::Tensor contiguous_as(const at::Tensor& tensor, at::ScalarType dtype) {
  if (has_elements_in_memory(tensor) && is_contiguous(tensor) && tensor.scalar_type() == dtype) {
    return alias_of(tensor);
  }
  at::Tensor copy = at::empty(tensor.sizes(), at::device(tensor.device()).dtype(dtype));
  copy_values(copy, tensor);
  return copy;
}

at::ScalarType widened(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) && c10::elementSize(dtype) < sizeof(float) ? at::kFloat : dtype;
}

bool laid_out_alike(const at::Tensor& one, const at::Tensor& other) {
  return has_elements_in_memory(other) && one.sizes() == other.sizes() &&
         one.strides() == other.strides() && one.is_non_overlapping_and_dense() &&
         one.is_conj() == other.is_conj() && one.is_neg() == other.is_neg() && one.numel() > 0;
}

void copy_values(const at::Tensor& to, const at::Tensor& from, NextRead read) {
  if (is_lazy(to.device())) {
    const UntrackedGuard untracked;
    to.copy_(from);
  } else if (!has_elements_in_memory(from)) {
    alias_of(to).zero_().add_(from.detach());
  } else if (to.is_cpu() && to.dtype() == from.dtype() && laid_out_alike(to, from) &&
             (to.nbytes() < kParallelCopyBytes || at::get_num_threads() == 1)) {
    if (read == NextRead::Late) {
      copy_non_temporal(to.data_ptr(), from.const_data_ptr(), to.nbytes());
    } else {
      std::memmove(to.data_ptr(), from.const_data_ptr(), to.nbytes());
    }
  } else {
    alias_of(to).copy_(alias_of(from));
  }
}

}  // namespace isograd
