#include "checkpoint/elements.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "checkpoint/catalog.h"
#include "compat/tensor.h"
#include "device/streams.h"
#include "device/tensors.h"

namespace isograd::checkpoint {
namespace {

/// Cuts the range into a few views of `tensor`, and passes each to `copy` with the corresponding
/// view of `flat`.
template <typename Copy>
void for_each_box(const at::Tensor& tensor, std::int64_t begin, const at::Tensor& flat,
                  const Copy& copy) {
  const std::int64_t size = flat.numel();
  if (tensor.is_contiguous() || tensor.dim() == 1) {
    copy(tensor.view(-1).narrow(0, begin, size), flat);
    return;
  }
  const std::int64_t row_size = tensor.numel() / tensor.size(0);
  for (std::int64_t done = 0; done < size;) {
    const std::int64_t row = (begin + done) / row_size;
    const std::int64_t column = (begin + done) % row_size;
    const std::int64_t rows = column == 0 ? (size - done) / row_size : 0;
    const at::Tensor flat_box =
        flat.narrow(0, done, rows > 0 ? rows * row_size : std::min(row_size - column, size - done));
    if (rows > 0) {
      const at::Tensor box = tensor.narrow(0, row, rows);
      copy(box, flat_box.view(box.sizes()));
    } else {
      for_each_box(tensor.select(0, row), column, flat_box, copy);
    }
    done += flat_box.numel();
  }
}

std::string obstacle_of(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return "an undefined tensor";
  }
  if (is_python_subclass(tensor)) {
    return "a tensor subclass with its own dispatch";
  }
  if (tensor.is_nested() || tensor.layout() != at::kStrided) {
    return tensor.is_nested() ? "a nested tensor" : text("a tensor of layout ", tensor.layout());
  }
  if (tensor.is_meta()) {
    return "a tensor on the meta device";
  }
  return dtype_of(tensor.scalar_type()) == nullptr ? text("a tensor of ", tensor.scalar_type())
                                                   : "";
}

}  // namespace

void check_storable(const at::Tensor& tensor, const std::string& place) {
  if (const std::string obstacle = obstacle_of(tensor); !obstacle.empty()) {
    throw UsageError(text(place, " is ", obstacle,
                          ", but checkpoints take only ordinary dense tensors that have memory."));
  }
}

// A lazy device cannot copy between its own tensors and the CPU's, only make new ones.

void copy_out(const at::Tensor& tensor, std::int64_t begin, const at::Tensor& flat) {
  const c10::NoGradGuard no_grad;
  for_each_box(alias_of(tensor), begin, flat,
               [](const at::Tensor& box, const at::Tensor& flat_box) {
                 flat_box.copy_(is_lazy(box.device()) ? box.cpu() : box);
               });
}

void copy_in(const at::Tensor& tensor, std::int64_t begin, const at::Tensor& flat) {
  const c10::NoGradGuard no_grad;
  for_each_box(alias_of(tensor), begin, flat,
               [](const at::Tensor& box, const at::Tensor& flat_box) {
                 box.copy_(is_lazy(box.device()) ? flat_box.to(box.device()) : flat_box);
               });
}

std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

std::optional<std::string_view> plain_bytes_of(const at::Tensor& tensor) {
  const bool is_plain =
      tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
      tensor.has_storage() && tensor.const_data_ptr() != nullptr &&
      (tensor.storage_offset() * tensor.itemsize()) + tensor.nbytes() <= tensor.storage().nbytes();
  return is_plain ? std::optional(bytes_of(tensor)) : std::nullopt;
}

at::Tensor tensor_of(std::string_view bytes) {
  at::Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

}  // namespace isograd::checkpoint
