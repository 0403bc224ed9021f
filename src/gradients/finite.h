#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "comm/communicator.h"
#include "gradients/model.h"

namespace isograd {

/// Has all ranks print one warning about the first gradient that is not finite on some rank. Local.
///
/// Reading every gradient would cost a fast step several percent. So in shared memory the reduction
/// finds the rank, and its result then gives the parameter. Elsewhere each rank reads its
/// own gradients.
class FiniteCheck {
 public:
  /// Both must outlive it.
  FiniteCheck(Communicator& comm, const ParameterSnapshot& snapshot);

  /// For each gradient before it is accumulated. It may be undefined.
  void see(std::size_t parameter, const at::Tensor& gradient, bool bypasses_comm);
  /// When the step's gradients are complete.
  void end_step();

 private:
  void warn(const std::vector<int>& ranks, std::size_t parameter);

  Communicator& comm_;
  const ParameterSnapshot& snapshot_;
  bool has_warned_ = false;
};

}  // namespace isograd
