#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "pipeline/stage_description.h"

namespace isograd {

/// Holds the gradients from earlier calls while `forward_backward` computes new ones. The reducers
/// then sum only the new gradients, and a call that fails can be undone. Local.
class GradientStash {
 public:
  /// Takes the gradients out of `tensors`, which must outlive the stash.
  explicit GradientStash(const std::vector<StageTensor>& tensors);
  GradientStash(const GradientStash&) = delete;
  GradientStash& operator=(const GradientStash&) = delete;
  /// Unless `merge` has been called, drops the new gradients and puts the earlier ones back.
  ~GradientStash();

  /// Multiplies the new gradients by `factor`, and adds the earlier ones. A transmitted copy of a
  /// tied weight is left with no gradient, since this rank does not update it.
  void merge(double factor);

 private:
  const std::vector<StageTensor>& tensors_;
  /// One for each tensor, until `merge`.
  std::vector<at::Tensor> earlier_;
};

}  // namespace isograd
