#include "sharding/aliasing.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "compat/storage.h"
#include "compat/tensor.h"
#include "device/streams.h"

namespace isograd {
namespace {

/// The addresses from a tensor's first byte to beyond its last.
struct AddressRange {
  std::size_t tensor;
  std::int64_t begin;
  std::int64_t end;
};

bool has_own_memory(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.numel() > 0 && !tensor.is_meta() &&
         !is_lazy(tensor.device()) && !is_python_subclass(tensor) &&
         storage_owner(tensor) == nullptr;
}

/// The bytes of `tensor` within `mask`, which has a flag for each address from `first` on.
at::Tensor bytes_within(const at::Tensor& mask, std::int64_t first, const at::Tensor& tensor,
                        const AddressRange& range) {
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  std::vector<std::int64_t> strides = tensor.strides().vec();
  const auto item = static_cast<std::int64_t>(tensor.itemsize());
  for (std::int64_t& stride : strides) {
    stride *= item;
  }
  sizes.push_back(item);
  strides.push_back(1);
  return mask.as_strided(sizes, strides, range.begin - first);
}

}  // namespace

std::optional<std::pair<std::size_t, std::size_t>> find_aliases(
    std::span<const at::Tensor> tensors,
    c10::function_ref<bool(std::size_t, std::size_t)> matters) {
  std::vector<AddressRange> ranges;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (const at::Tensor& tensor = tensors[index]; has_own_memory(tensor)) {
      std::int64_t last = 0;
      for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
        last += (tensor.size(dim) - 1) * tensor.stride(dim);
      }
      const auto begin = reinterpret_cast<std::intptr_t>(tensor.const_data_ptr());
      ranges.push_back(
          {index, begin, begin + ((last + 1) * static_cast<std::int64_t>(tensor.itemsize()))});
    }
  }
  std::ranges::stable_sort(ranges, {}, &AddressRange::begin);
  for (auto one = ranges.begin(); one != ranges.end(); ++one) {
    for (auto other = one + 1; other != ranges.end() && other->begin < one->end; ++other) {
      const auto [first, second] = std::minmax(one->tensor, other->tensor);
      if (tensors[first].device() != tensors[second].device() || !matters(first, second)) {
        continue;
      }
      const at::Tensor mask = at::zeros({std::max(one->end, other->end) - one->begin}, at::kBool);
      bytes_within(mask, one->begin, tensors[one->tensor], *one).fill_(true);
      if (bytes_within(mask, one->begin, tensors[other->tensor], *other).any().item<bool>()) {
        return std::pair(first, second);
      }
    }
  }
  return std::nullopt;
}

}  // namespace isograd
