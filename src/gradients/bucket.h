#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "gradients/plan.h"

namespace isograd {

class Communicator;

/// The memory of one bucket, which is allocated when it is first used.
///
/// Each slot has a storage of its own over the flat tensor, whose use count shows whether user
/// code still holds a gradient that lives there. On a lazy device no gradient does, and a view is
/// good only until the next write to the bucket.
class Bucket {
 public:
  Bucket(BucketPlan plan, const Communicator& comm) : plan_(std::move(plan)), comm_(&comm) {}

  [[nodiscard]] const BucketPlan& plan() const { return plan_; }
  const at::Tensor& flat();
  /// For a bucket that is `alone`: makes the memory of `gradient` the bucket's, which saves a copy.
  /// Returns false, and does nothing, unless it is in a pool and laid out like `parameter`.
  bool adopt(const at::Tensor& gradient, const at::Tensor& parameter);
  [[nodiscard]] bool has_adopted() const { return has_adopted_; }
  /// For a lazy device: replaces the flat tensor with `values`, by slot. Undefined ones are zeros.
  void assemble(const std::vector<at::Tensor>& values);
  /// A new tensor on the slot, laid out like `parameter`.
  at::Tensor view(std::size_t slot, const at::Tensor& parameter);
  /// Whether `gradient`, which may be undefined, is such a view.
  [[nodiscard]] bool holds(std::size_t slot, const at::Tensor& parameter,
                           const at::Tensor& gradient) const;
  /// Whether any tensor is on the slot.
  [[nodiscard]] bool is_referenced(std::size_t slot) const;
  /// Leaves the memory to whoever still uses it, and takes new memory at the next use.
  void abandon();

  /// Whether `gradient` is a view of any bucket, past or present.
  static bool is_view(const at::Tensor& gradient);

 private:
  [[nodiscard]] void* address(std::size_t slot) const;

  BucketPlan plan_;
  const Communicator* comm_;
  at::Tensor flat_;
  bool has_adopted_ = false;
  std::vector<c10::Storage> storages_;
};

}  // namespace isograd
