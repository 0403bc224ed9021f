#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <vector>

#include "comm/communicator.h"
#include "comm/staging.h"
#include "gradients/model.h"
#include "gradients/plan.h"

namespace isograd {

/// Has all ranks print one warning about the first gradient that is not finite on some rank. Local.
///
/// Reading every gradient would cost a fast step several percent. So in shared memory the reduction
/// finds the rank, and its result then gives the parameter. Elsewhere each rank reads its
/// own gradients. An accelerator does that for a bucket at a time, and the host never waits for the
/// answer, so the warning may come a step later.
class FiniteCheck {
 public:
  /// Both must outlive it.
  FiniteCheck(Communicator& comm, const ParameterSnapshot& snapshot);

  /// For each gradient before it is accumulated. It may be undefined.
  void see(std::size_t parameter, const at::Tensor& gradient, bool bypasses_comm);
  /// For a bucket on an accelerator, before it is reduced. `gradients` are by slot, and some may be
  /// undefined.
  void see_on_device(const BucketPlan& bucket, const std::vector<at::Tensor>& gradients);
  /// When the step's gradients are complete.
  void end_step();

 private:
  /// The largest magnitudes in some gradients, on their way to the host.
  struct Maxima {
    std::vector<std::size_t> parameters;
    HostCopy values;
  };

  void read_arrived_maxima();
  void warn(const std::vector<int>& ranks, std::size_t parameter);

  Communicator& comm_;
  const ParameterSnapshot& snapshot_;
  std::deque<Maxima> maxima_;
  bool has_warned_ = false;
};

}  // namespace isograd
