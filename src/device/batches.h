#pragma once

// Work on many tensors, collected so that an accelerator needs only a few kernels for all of it.
// On the CPU each piece is done at once. A batch keeps its tensors alive until it has used them.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "device/tensors.h"

namespace isograd {

/// Pairs of tensors, sorted into the lists that one multi-tensor kernel can take.
class PairLists {
 public:
  struct List {
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> sources;
    std::int64_t elements = 0;
  };

  /// Returns the list that the pair has joined.
  List& add(const at::Tensor& target, const at::Tensor& source);
  std::vector<List> take() { return std::exchange(lists_, {}); }

 private:
  std::vector<List> lists_;
};

/// Calls of `copy_values`.
class CopyBatch {
 public:
  void add(const at::Tensor& to, const at::Tensor& from, NextRead read = NextRead::Soon);
  /// As `contiguous_as`. The result has its values after `finish`.
  at::Tensor convert(const at::Tensor& tensor, at::ScalarType dtype);
  void finish();

 private:
  PairLists pairs_;
};

/// Carries edits from rounded copies back to their originals. An element of an original keeps all
/// its bits if the copy's is still its rounded value, and takes the copy's value otherwise.
class EditBatch {
 public:
  /// Both are contiguous.
  void add(const at::Tensor& original, const at::Tensor& copy);
  void finish();

 private:
  PairLists pairs_;
};

/// The places of the defined `tensors`, in lists that each have one device and dtype.
std::vector<std::vector<std::size_t>> sort_by_kind(const std::vector<at::Tensor>& tensors);

/// The norms of tensors that have one device and dtype, and some elements, in at least 32 bits.
at::Tensor norms_of(const std::vector<at::Tensor>& tensors, double order);

}  // namespace isograd
