#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "tensor_parallel/sketch.h"
#include "tensor_parallel/tensor_group.h"

namespace isograd {

/// Compares one parameter between the ranks of a tensor-parallel group, from a hook on its
/// gradient. Sharded weights are gathered at that moment.
///
/// - A whole parameter's first gradient that is finite and not zero must be the same on all ranks.
///   Otherwise the job fails: the gradient is partial, and nothing sums it.
/// - A whole parameter's values are compared once in 64 passes. A difference draws only a warning,
///   since an optimizer may turn gradients that are pure rounding into large updates.
/// - A split matrix draws a warning if its slices are equal in the first pass. They were then
///   initialised after the split, from the generator that the ranks share.
class WeightCheck {
 public:
  WeightCheck(std::shared_ptr<TensorGroup> group, std::string name, bool is_split);

  /// Collective. Returns whether it has anything left to check.
  bool see(const at::Tensor& parameter, const at::Tensor& gradient);

 private:
  /// Each rank's sketch of `tensor`, which is empty if that has no memory.
  std::vector<Sketch> compare(const at::Tensor& tensor);
  void check_gradient(const at::Tensor& gradient);
  void check_drift(const at::Tensor& parameter);
  void check_slices(const at::Tensor& parameter);

  std::shared_ptr<TensorGroup> group_;
  std::string name_;
  bool is_split_;
  std::uint64_t turn_;
  bool has_checked_gradient_ = false;
};

}  // namespace isograd
