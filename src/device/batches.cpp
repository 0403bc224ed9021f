#include "device/batches.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cstring>

#include "device/streams.h"

namespace isograd {
namespace {

/// Bounds the temporary memory of an `EditBatch`.
constexpr std::int64_t kMostEditedElements = std::int64_t{4} << 20;

bool are_of_one_kind(const at::Tensor& one, const at::Tensor& other) {
  return one.dtype() == other.dtype() && one.device() == other.device();
}

at::Tensor with_edits(const at::Tensor& original, const at::Tensor& rounded,
                      const at::Tensor& copy) {
  return at::where(copy.eq(rounded), original, copy.to(original.scalar_type()));
}

void carry_edits(const PairLists::List& list) {
  if (list.targets.empty()) {
    return;
  }
  const auto joined = [](const std::vector<at::Tensor>& tensors) {
    return tensors.size() == 1 ? tensors.front() : at::cat(tensors);
  };
  const at::Tensor originals = joined(list.targets);
  const at::Tensor copies = joined(list.sources);
  const at::Tensor edited = with_edits(originals, originals.to(copies.scalar_type()), copies);
  CopyBatch back;
  std::int64_t begin = 0;
  for (const at::Tensor& original : list.targets) {
    back.add(original, flat_view(edited, begin, original.sizes()));
    begin += original.numel();
  }
  back.finish();
}

}  // namespace

PairLists::List& PairLists::add(const at::Tensor& target, const at::Tensor& source) {
  const auto found = std::ranges::find_if(lists_, [&](const List& list) {
    return list.targets.empty() || (are_of_one_kind(list.targets.front(), target) &&
                                    are_of_one_kind(list.sources.front(), source));
  });
  List& list = found != lists_.end() ? *found : lists_.emplace_back();
  list.targets.push_back(alias_of(target));
  list.sources.push_back(alias_of(source));
  list.elements += target.numel();
  return list;
}

void CopyBatch::add(const at::Tensor& to, const at::Tensor& from, NextRead read) {
  // One pair with different layouts would send the whole list down `_foreach_copy_`'s slow path.
  if (has_streams(to.device()) && laid_out_alike(to, from)) {
    pairs_.add(to, from);
  } else {
    copy_values(to, from, read);
  }
}

at::Tensor CopyBatch::convert(const at::Tensor& tensor, at::ScalarType dtype) {
  if (tensor.scalar_type() == dtype) {
    return contiguous_as(tensor, dtype);
  }
  at::Tensor copy = at::empty(tensor.sizes(), at::device(tensor.device()).dtype(dtype));
  add(copy, tensor);
  return copy;
}

void CopyBatch::finish() {
  for (const PairLists::List& list : pairs_.take()) {
    at::_foreach_copy_(list.targets, list.sources);
  }
}

void EditBatch::add(const at::Tensor& original, const at::Tensor& copy) {
  const std::int64_t count = original.numel();
  if (count == 0) {
    return;
  }
  if (original.is_cpu()) {
    // Edits are rare, but asking an accelerator whether there are any would wait for it.
    if (const at::Tensor rounded = contiguous_as(original, copy.scalar_type());
        std::memcmp(copy.const_data_ptr(), rounded.const_data_ptr(), copy.nbytes()) != 0) {
      copy_values(original, with_edits(original, rounded, copy));
    }
    return;
  }
  for (std::int64_t begin = 0; begin < count; begin += kMostEditedElements) {
    const std::int64_t size = std::min(kMostEditedElements, count - begin);
    PairLists::List& list =
        pairs_.add(flat_view(original, begin, {size}), flat_view(copy, begin, {size}));
    if (list.elements >= kMostEditedElements) {
      carry_edits(std::exchange(list, {}));
    }
  }
}

void EditBatch::finish() {
  std::ranges::for_each(pairs_.take(), carry_edits);
}

std::vector<std::vector<std::size_t>> sort_by_kind(const std::vector<at::Tensor>& tensors) {
  std::vector<std::vector<std::size_t>> kinds;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].defined()) {
      const auto found = std::ranges::find_if(kinds, [&](const auto& kind) {
        return are_of_one_kind(tensors[kind.front()], tensors[index]);
      });
      (found != kinds.end() ? *found : kinds.emplace_back()).push_back(index);
    }
  }
  return kinds;
}

at::Tensor norms_of(const std::vector<at::Tensor>& tensors, double order) {
  return at::stack(at::_foreach_norm(tensors, order, widened(tensors.front().scalar_type())));
}

}  // namespace isograd
